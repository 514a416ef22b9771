# Sources that the build writes: protobuf's, the built-in files and the commit.

foreach(name agreement hivemind libp2p nat planning state transfer)
  set(stem ${GENERATED_DIR}/net/wire/${name}.pb-c)
  add_custom_command(OUTPUT ${stem}.c ${stem}.h
    COMMAND ${PROTOC_C} --proto_path=${PROJECT_SOURCE_DIR} --c_out=${GENERATED_DIR} net/wire/${name}.proto
    DEPENDS net/wire/${name}.proto)
  list(APPEND PROTO_SOURCES ${stem}.c ${stem}.h)
endforeach()

function(read_as_c_string path result)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${path})
  file(READ ${path} hex HEX)
  string(REGEX REPLACE "(..)" "\\\\x\\1" escaped "${hex}")
  set(${result} "\"${escaped}\"" PARENT_SCOPE)
endfunction()

if(APIARY_PROGRAMS)
  include(cmake/report_page.cmake)
endif()

function(table_of_files pattern result)
  file(GLOB paths CONFIGURE_DEPENDS ${pattern})
  set(table "")
  foreach(path ${paths})
    get_filename_component(name ${path} NAME_WE)
    read_as_c_string(${path} text)
    string(APPEND table "    {\"${name}\", ${text}},\n")
  endforeach()
  set(${result} "{\n${table}    {0},\n}" PARENT_SCOPE)
endfunction()

table_of_files(scenarios/*.toml presets)
table_of_files(scenarios/profiles/*.toml profiles)
file(CONFIGURE OUTPUT ${GENERATED_DIR}/presets.c CONTENT "#include \"scenarios/loader/presets.h\"
const struct preset PRESETS[] = ${presets};
const struct preset PROFILES[] = ${profiles};\n")

# Runs with every build, and touches its file only when the answer has changed.
add_custom_target(apiary_commit
  COMMAND ${CMAKE_COMMAND} -DSOURCE_DIR=${PROJECT_SOURCE_DIR} -DOUTPUT=${GENERATED_DIR}/version.c
          -DVERSION=${PROJECT_VERSION} -P ${PROJECT_SOURCE_DIR}/cmake/write_version.cmake
  BYPRODUCTS ${GENERATED_DIR}/version.c)
