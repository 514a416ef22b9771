# The programs that ./run bench compares with.
add_executable(bench_matmul matmul.c)
target_link_libraries(bench_matmul apiary_base ${CMAKE_DL_LIBS})

add_executable(bench_multiply_add multiply_add.c)
target_link_libraries(bench_multiply_add apiary_base)
target_compile_options(bench_multiply_add PRIVATE -O3 -ffp-contract=fast)

find_library(OPENDHT_LIBRARY opendht REQUIRED)
add_executable(bench_opendht opendht.cpp)
target_link_libraries(bench_opendht ${OPENDHT_LIBRARY} Threads::Threads)
target_compile_options(bench_opendht PRIVATE -O2)

add_executable(bench_round_trip round_trip.c)
target_link_libraries(bench_round_trip apiary_base)

add_executable(bench_step step.c)
target_link_libraries(bench_step apiary)

add_executable(bench_download download.c)
target_link_libraries(bench_download apiary_sim)

# Only ./run bench installs SimGrid, which is large.
find_library(SIMGRID_LIBRARY simgrid)
if(SIMGRID_LIBRARY)
  add_executable(bench_simgrid simgrid.cpp)
  target_link_libraries(bench_simgrid ${SIMGRID_LIBRARY})
  target_compile_options(bench_simgrid PRIVATE -O2)
endif()
