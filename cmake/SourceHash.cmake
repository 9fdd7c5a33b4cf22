# Usage: cmake -DLIST=FILE -DOUTPUT=HEADER -P SourceHash.cmake
# Writes a header with one hash of all the files that FILE names.

file(STRINGS ${LIST} sources)
foreach(source ${sources})
  file(SHA256 ${source} hash)
  string(APPEND hashes ${hash})
endforeach()
string(SHA256 hash "${hashes}")
file(WRITE ${OUTPUT} "#pragma once\n#define GRADPLAN_SOURCE_HASH \"${hash}\"\n")
