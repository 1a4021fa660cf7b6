"""The part of the backend that converts operands, on any NVIDIA GPU."""

from fp8dispatch.backend import Backend


class Converters(Backend):
    pass
