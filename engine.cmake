# Leaves llama.cpp's `common` and HTTP libraries, which llamaloom never loads, out of its compile:
#
#     CMAKE_TOOLCHAIN_FILE="$PWD/engine.cmake" pip install .
#
# llama-cpp-python forces this option on in CMake's cache, so -D has no effect. A plain variable
# hides the cache's, and a toolchain file is the one script that CMake takes from the environment.
set(LLAMA_BUILD_COMMON OFF)
