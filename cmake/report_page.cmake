# The fixed parts of the page of `results report`: results/page, and Vega as it is installed. Writes, in GENERATED_DIR:
#   report_opening.c      the strings that results/report.c declares
#   report_licences.txt   the licences of the libraries, for the page and the Debian package
#   report_libraries.txt  a name and a file for each library, for the wheel

# Debian has Vega's modules, but not their bundle. These are the ones that the charts need, each after its own needs.
set(VEGA_MODULES util canvas time format loader dataflow statistics scale scenegraph expression selection
  event-selector functions runtime parser view transforms view-transforms encode)
find_path(VEGA_DIR vega-view.min.js PATH_SUFFIXES share/javascript/vega)
find_file(VEGA_LICENCE copyright PATH_SUFFIXES share/doc/libjs-vega)
# The modules have parts of D3 compiled in, which Vega's file does not mention.
find_file(D3_LICENCE copyright PATH_SUFFIXES share/doc/libjs-d3-format)

function(append_file variable before path after)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${path})
  file(READ ${path} text)
  string(REGEX REPLACE "//# sourceMappingURL=[^\n]*" "" text "${text}")
  set(${variable} "${${variable}}${before}${text}${after}" PARENT_SCOPE)
endfunction()

function(append_page_scripts variable)
  foreach(name ${ARGN})
    append_file(${variable} "<script>\n" ${PROJECT_SOURCE_DIR}/results/page/${name}.js "</script>\n")
  endforeach()
  set(${variable} "${${variable}}" PARENT_SCOPE)
endfunction()

function(write_report_page)
  foreach(part opening scripts licences libraries source)
    set(${part} "")
  endforeach()
  append_file(opening "" ${PROJECT_SOURCE_DIR}/results/page/opening.html "")
  append_page_scripts(scripts quantities columns table)
  if(VEGA_DIR AND VEGA_LICENCE AND D3_LICENCE)
    append_page_scripts(scripts modules)
    foreach(name ${VEGA_MODULES})
      append_file(scripts "<script data-module=vega-${name}>" ${VEGA_DIR}/vega-${name}.min.js "</script>\n")
    endforeach()
    append_page_scripts(scripts axes plots sweeps figures)
    append_file(licences "The program `results` and its reports contain Vega:\n\n" ${VEGA_LICENCE} "")
    append_file(licences "\nVega contains modules of D3, such as this one:\n\n" ${D3_LICENCE} "")
    set(libraries "Vega ${VEGA_DIR}/vega-view.min.js\nD3 ${D3_LICENCE}\n")
  else()
    message(WARNING "Reports will have no charts. Install what Debian calls libjs-vega and libjs-d3-format, "
                    "or set VEGA_DIR, VEGA_LICENCE and D3_LICENCE.")
  endif()
  file(CONFIGURE OUTPUT ${GENERATED_DIR}/report_libraries.txt CONTENT "@libraries@" @ONLY)

  # The assembler takes half a megabyte at once, whereas a string literal of that size slows CMake and the compiler.
  foreach(part opening scripts licences)
    set(path ${GENERATED_DIR}/report_${part}.txt)
    file(CONFIGURE OUTPUT ${path} CONTENT "@${part}@" @ONLY)
    string(TOUPPER REPORT_${part} symbol)
    string(SHA1 hash "${${part}}") # so that a new text is a new source
    string(APPEND source "// ${hash}\n__asm__(\".pushsection .rodata; .globl ${symbol}; .hidden ${symbol}; "
                         "${symbol}: .incbin \\\"${path}\\\"; .byte 0; .popsection\");\n")
  endforeach()
  file(CONFIGURE OUTPUT ${GENERATED_DIR}/report_opening.c CONTENT "@source@" @ONLY)
endfunction()

write_report_page()
