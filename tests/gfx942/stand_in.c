// The calls of the HIP runtime that the hip backend makes, passed on to stand_in.py.

int (*load_module)(void** module, const void* image);
int (*get_function)(void** function, void* module, const char* name);
int (*launch)(void* function, const unsigned* sizes, void* stream, void** parameters, void** extra);

const char* hipGetErrorName(int error) { return error ? "hipErrorUnknown" : "hipSuccess"; }

int hipModuleLoadData(void** module, const void* image) { return load_module(module, image); }

int hipModuleGetFunction(void** function, void* module, const char* name) {
  return get_function(function, module, name);
}

int hipModuleLaunchKernel(void* function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                          unsigned block_y, unsigned block_z, unsigned lds_bytes, void* stream,
                          void** parameters, void** extra) {
  unsigned sizes[] = {grid_x, grid_y, grid_z, block_x, block_y, block_z, lds_bytes};
  return launch(function, sizes, stream, parameters, extra);
}
