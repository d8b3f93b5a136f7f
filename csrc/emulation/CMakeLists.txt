# The same files as nvcc compiles, as C++, against this folder's cuda_runtime.h.
set_source_files_properties(${cuda_sources} PROPERTIES LANGUAGE CXX)
set_source_files_properties(warp.cpp PROPERTIES COMPILE_OPTIONS "-fno-sanitize=all;-fcf-protection=none")
add_library(emulated OBJECT ${cuda_sources} warp.cpp)
target_include_directories(emulated PRIVATE .)
target_compile_definitions(emulated PRIVATE CALKIT_ISA=emulated)
target_compile_definitions(_native PRIVATE CALKIT_EMULATE_CUDA)
target_link_libraries(_native PRIVATE emulated)
