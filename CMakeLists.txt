cmake_minimum_required(VERSION 3.18...3.31)

# The kernels use vector extensions, which Microsoft's compiler lacks. GCC for Windows has them, but
# misaligns them on the stack.
set(windows_advice "On Windows, Dunnock is built with Clang. In the Visual Studio Installer, add \
\"Desktop development with C++\", and within it \"C++ Clang tools for Windows\".")
if(CMAKE_GENERATOR MATCHES "^Visual Studio" AND NOT CMAKE_GENERATOR_TOOLSET)
  message(NOTICE "${windows_advice}") # without them, `project` fails before it can be explained
  set(CMAKE_GENERATOR_TOOLSET ClangCL CACHE INTERNAL "")
endif()

project(dunnock LANGUAGES CXX)

option(DUNNOCK_EMULATE "Also build the x86 kernels over SIMDe, if it is installed, for tests" OFF)
option(DUNNOCK_WERROR "Treat compiler warnings as errors" OFF)

if(WIN32 AND NOT CMAKE_CXX_COMPILER_ID MATCHES "Clang")
  message(FATAL_ERROR "${windows_advice} Then set the environment variable CXX to clang-cl.")
elseif(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "Dunnock's kernels use vector extensions: build with GCC or Clang.")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_MSVC_RUNTIME_LIBRARY MultiThreaded) # static, as Python comes with no C++ runtime

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# clang-cl takes GCC's flags only behind a prefix. Without it, -Wall would mean every warning.
function(add_flags target scope)
  if(MSVC)
    list(TRANSFORM ARGN PREPEND /clang:)
  endif()
  target_compile_options(${target} ${scope} ${ARGN})
endfunction()

# Results are bit-identical only while the compiler fuses and regroups nothing by itself.
add_library(dunnock_options INTERFACE)
target_include_directories(dunnock_options INTERFACE native)
add_flags(dunnock_options INTERFACE
  -ffp-contract=off -fno-math-errno -fno-strict-aliasing -Wall -Wextra)
if(DUNNOCK_WERROR)
  add_flags(dunnock_options INTERFACE -Werror)
endif()
if(WIN32)
  target_compile_definitions(dunnock_options INTERFACE NOMINMAX WIN32_LEAN_AND_MEAN)
endif()

nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS
  native/bindings/module.cpp
  native/bindings/program.cpp
  native/bindings/runner.cpp
  native/bindings/candidates.cpp
  native/bindings/weights.cpp
  native/cache.cpp
  native/isa.cpp
  native/matrix.cpp
  native/memory.cpp
  native/pool.cpp
  native/table.cpp
  native/runner/attention_op.cpp
  native/runner/experts_op.cpp
  native/runner/formula.cpp
  native/runner/limits.cpp
  native/runner/linear_op.cpp
  native/runner/map_op.cpp
  native/runner/program.cpp
  native/runner/rescore_op.cpp
  native/runner/row_ops.cpp
  native/runner/runner.cpp
  native/runner/scan_op.cpp
  native/runner/scoring.cpp
  native/runner/step.cpp
  native/candidates/changing.cpp
  native/candidates/drawing.cpp
  native/candidates/measuring.cpp
  native/candidates/narrowing.cpp
  native/candidates/selection.cpp)
target_link_libraries(_native PRIVATE dunnock_options Threads::Threads)

# The one kernel source, over the given header of native/simd, with any further compiler flags.
function(add_kernels name header)
  string(REPLACE "-" "_" namespace ${name})
  add_library(${namespace} OBJECT native/kernels/kernels.cpp)
  target_link_libraries(${namespace} PRIVATE dunnock_options)
  target_compile_definitions(${namespace} PRIVATE
    DUNNOCK_ISA=${namespace} DUNNOCK_ISA_NAME="${name}" DUNNOCK_ISA_HEADER="simd/${header}")
  add_flags(${namespace} PRIVATE ${ARGN})
  target_link_libraries(_native PRIVATE ${namespace})
endfunction()

add_kernels(generic generic.h)

include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" DUNNOCK_X86)
if(DUNNOCK_X86)
  set(avx2_flags -mavx2 -mfma -mf16c)
  add_kernels(avx2 avx2.h ${avx2_flags})
  add_kernels(avx512 avx512.h ${avx2_flags}
    -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
  target_compile_definitions(_native PRIVATE DUNNOCK_X86)
endif()

check_cxx_symbol_exists(__aarch64__ "" DUNNOCK_ARM)
if(DUNNOCK_ARM)
  add_kernels(neon neon.h -march=armv8.2-a+dotprod)
  # GCC's first scheduling pass hoists a tile's loads, and then spills its sums to make room.
  target_compile_options(neon PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  target_compile_definitions(_native PRIVATE DUNNOCK_ARM)
endif()

if(DUNNOCK_EMULATE AND DUNNOCK_X86)
  find_path(SIMDE_INCLUDE_DIR simde/x86/avx2.h)
  if(SIMDE_INCLUDE_DIR)
    foreach(set avx2 avx512)
      add_kernels(${set}-emulated ${set}.h -DDUNNOCK_EMULATED -O1 -Wno-psabi)
      target_include_directories(${set}_emulated SYSTEM PRIVATE ${SIMDE_INCLUDE_DIR})
    endforeach()
    target_compile_definitions(_native PRIVATE DUNNOCK_WITH_EMULATION)
  else()
    message(WARNING "SIMDe is not installed, so only this CPU's instruction sets can be tested.")
  endif()
endif()

install(TARGETS _native LIBRARY DESTINATION dunnock)
