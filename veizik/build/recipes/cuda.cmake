# Follows ggml.cmake. As in shared.cmake, the module must not depend on where it was built, but
# nvcc splits what it passes on at spaces and commas.
if(LLAMA_SOURCE MATCHES "^[A-Za-z0-9_./+-]+$")
  target_compile_options(ggml-cuda PRIVATE "-Xcompiler=-ffile-prefix-map=${LLAMA_SOURCE}=llama.cpp")
endif()
