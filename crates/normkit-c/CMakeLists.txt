# Builds the libraries with Cargo. After `add_subdirectory`, link normkit::static or normkit::shared.
cmake_minimum_required(VERSION 3.20)
project(normkit LANGUAGES CXX)

set(NORMKIT_TARGET "" CACHE STRING "Rust's name for the target, when cross-compiling")
set(NORMKIT_BUILT "" CACHE PATH "A directory with both libraries, to use instead of running Cargo")

set(built "${NORMKIT_BUILT}")
if(NOT built)
    set(built "${CMAKE_CURRENT_BINARY_DIR}/cargo/${NORMKIT_TARGET}/release")
    add_custom_target(normkit_cargo ALL
        COMMAND cargo build --release --locked --package normkit-c
            --target-dir "${CMAKE_CURRENT_BINARY_DIR}/cargo"
            "$<$<BOOL:${NORMKIT_TARGET}>:--target=${NORMKIT_TARGET}>"
        BYPRODUCTS
            "${built}/${CMAKE_STATIC_LIBRARY_PREFIX}normkit_c${CMAKE_STATIC_LIBRARY_SUFFIX}"
            "${built}/${CMAKE_SHARED_LIBRARY_PREFIX}normkit_c${CMAKE_SHARED_LIBRARY_SUFFIX}"
        WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
        COMMAND_EXPAND_LISTS VERBATIM)
endif()

find_path(DLPACK_INCLUDE_DIR dlpack/dlpack.h REQUIRED)
foreach(linkage static shared)
    string(TOUPPER ${linkage} type)
    add_library(normkit::${linkage} ${type} IMPORTED GLOBAL)
    set_target_properties(normkit::${linkage} PROPERTIES
        IMPORTED_LOCATION
            "${built}/${CMAKE_${type}_LIBRARY_PREFIX}normkit_c${CMAKE_${type}_LIBRARY_SUFFIX}"
        INTERFACE_INCLUDE_DIRECTORIES "${CMAKE_CURRENT_SOURCE_DIR}/include;${DLPACK_INCLUDE_DIR}")
    if(NOT NORMKIT_BUILT)
        add_dependencies(normkit::${linkage} normkit_cargo)
    endif()
endforeach()

# What Rust's standard library needs.
find_package(Threads REQUIRED)
if(WIN32)
    set_property(TARGET normkit::shared PROPERTY IMPORTED_IMPLIB "${built}/normkit_c.dll.lib")
    target_link_libraries(normkit::static INTERFACE ntdll userenv ws2_32)
else()
    set_property(TARGET normkit::shared PROPERTY IMPORTED_NO_SONAME TRUE)
    target_link_libraries(normkit::static INTERFACE Threads::Threads ${CMAKE_DL_LIBS} m)
endif()
