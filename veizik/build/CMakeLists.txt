# Builds llama-server and its libraries from the llama.cpp tree named by LLAMA_SOURCE.
cmake_minimum_required(VERSION 3.24)
project(veizik_engine C CXX)

set(BUILD_SHARED_LIBS ON)
foreach(part COMMON TOOLS SERVER)
  set(LLAMA_BUILD_${part} ON)
endforeach()
# Nothing may be downloaded during the build, and the engine needs no TLS of its own.
set(LLAMA_USE_PREBUILT_UI OFF CACHE BOOL "")
set(LLAMA_OPENSSL OFF CACHE BOOL "")
set(LLAMA_ALL_WARNINGS OFF CACHE BOOL "")
set(GGML_CCACHE OFF CACHE BOOL "")
set(LLAMA_BUILD_NUMBER 0)
set(LLAMA_BUILD_COMMIT "${ENGINE_LABEL}")

# Exactly $ORIGIN: the build-tree default ends in a colon, which also searches the current folder.
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
set(CMAKE_INSTALL_RPATH "$ORIGIN")

# The same source gives the same bytes wherever it is built.
add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-ffile-prefix-map=${LLAMA_SOURCE}=llama.cpp>")
add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-ffile-prefix-map=${CMAKE_BINARY_DIR}=build>")
# Fewer symbols for the loader to bind at each start.
add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-fno-semantic-interposition;-pipe>")
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-fvisibility-inlines-hidden>")
add_link_options(-s LINKER:-Bsymbolic-functions LINKER:--as-needed)

add_subdirectory("${LLAMA_SOURCE}" llama.cpp EXCLUDE_FROM_ALL)

# A pack holds regular files only, so libraries get plain names and no version links.
foreach(library ggml ggml-base ggml-cpu ggml-cuda llama llama-common mtmd)
  if(TARGET ${library})
    set_property(TARGET ${library} PROPERTY VERSION)
    set_property(TARGET ${library} PROPERTY SOVERSION)
  endif()
endforeach()

# The arithmetic is all in ggml, which keeps -O3. The rest compiles much sooner at -O1 with
# the standard headers parsed once.
set(standard_headers algorithm array atomic chrono condition_variable filesystem fstream functional
    map memory mutex optional random regex set sstream string thread unordered_map unordered_set
    variant vector)
list(TRANSFORM standard_headers REPLACE "(.+)" "$<$<COMPILE_LANGUAGE:CXX>:<\\1$<ANGLE-R>>")
foreach(target llama llama-common mtmd server-context llama-server-impl)
  target_precompile_headers(${target} PRIVATE ${standard_headers})
endforeach()
foreach(target llama llama-common mtmd server-context llama-server-impl cpp-httplib)
  target_compile_options(${target} PRIVATE -O1)
endforeach()

# Sampling walks the whole vocabulary for every token.
set_source_files_properties("${LLAMA_SOURCE}/src/llama-sampler.cpp" TARGET_DIRECTORY llama
    PROPERTIES COMPILE_OPTIONS -O3 SKIP_PRECOMPILE_HEADERS ON)
set_source_files_properties("${LLAMA_SOURCE}/common/sampling.cpp" TARGET_DIRECTORY llama-common
    PROPERTIES COMPILE_OPTIONS -O3 SKIP_PRECOMPILE_HEADERS ON)
