// Division by a number that the host knows. The GPU's own would hold up a block's first load by some hundred cycles.
//
// It serves both vendors, so whoever includes it defines DEVICE.
#pragma once

// For a dividend below 2^31, and the divisor's `inverse` from division.py.
DEVICE unsigned quotient(unsigned dividend, unsigned long long inverse) {
  const unsigned long long twice = 2 * dividend;
  return (twice * unsigned(inverse >> 32) + (twice * unsigned(inverse) >> 32)) >> 32;
}
