# The tests that have threads, without Criterion: see criterion/criterion.h here. Only ./run races builds them.
set(sources api/experts_test.c api/library_test.c api/transfer_test.c
  compute/expert_test.c net/averaging_test.c net/contract_test.c net/dht_test.c
  net/io_threads_test.c net/live_average_test.c net/live_server_test.c net/misbehaving_clients_test.c
  net/nat_test.c net/transfer_test.c scenarios/averaging_test.c scenarios/run_test.c
  support/averagers.c support/emulated_gpu.c support/testbed.c support/raw_client.c support/shell.c support/vectors.c)
list(TRANSFORM sources PREPEND ${PROJECT_SOURCE_DIR}/tests/)
add_library(race_runner OBJECT EXCLUDE_FROM_ALL runner.c)
target_include_directories(race_runner BEFORE PUBLIC .)
add_executable(apiary_races EXCLUDE_FROM_ALL ${sources})
set_target_properties(apiary_races PROPERTIES EXPORT_COMPILE_COMMANDS OFF) # or lint would read each test twice
target_link_libraries(apiary_races race_runner apiary_sim apiary_cli_real apiary_device_suite)
target_compile_options(race_runner PUBLIC -Wno-missing-prototypes -Wno-format-nonliteral -Wno-sign-compare)
target_compile_definitions(apiary_races PRIVATE SOURCE_DIR="${PROJECT_SOURCE_DIR}" BINARY_DIR="${PROJECT_BINARY_DIR}"
  SANITIZED=1)
add_dependencies(apiary_races real emulated_cuda)
