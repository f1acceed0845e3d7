cmake_minimum_required(VERSION 3.20)
project(normkit_example LANGUAGES CXX)
add_subdirectory(.. normkit)

foreach(linkage static shared)
    add_executable(example_${linkage} example.cpp)
    target_compile_features(example_${linkage} PRIVATE cxx_std_17)
    target_link_libraries(example_${linkage} PRIVATE normkit::${linkage})
endforeach()
