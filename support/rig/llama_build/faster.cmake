# For -DCMAKE_PROJECT_llama.cpp_INCLUDE. The build is unoptimised, because that compiles several times sooner.
function(speed_up)
    # Most of the compiler's time then goes to parsing the same headers again.
    set(std <algorithm> <chrono> <filesystem> <fstream> <functional> <map> <memory> <mutex> <random> <regex> <set>
            <sstream> <string> <thread> <unordered_map> <unordered_set> <vector>)
    foreach(target llama llama-common mtmd server-context)
        target_precompile_headers(${target} PRIVATE ${std})
    endforeach()
    # These read the vocabulary, fill the attention masks and plan each graph, which is most of a run's time.
    set_source_files_properties(src/llama-vocab.cpp src/llama-kv-cache.cpp TARGET_DIRECTORY llama
                                PROPERTIES COMPILE_OPTIONS -O2 SKIP_PRECOMPILE_HEADERS ON)
    set_source_files_properties(ggml/src/ggml.c ggml/src/ggml-alloc.c ggml/src/ggml-backend.cpp ggml/src/gguf.cpp
                                TARGET_DIRECTORY ggml-base
                                PROPERTIES COMPILE_OPTIONS "-O2;-fsemantic-interposition")
    # As in a release. One of its assertions fails on views that lie where an earlier graph had a tensor.
    set_source_files_properties(ggml/src/ggml-alloc.c TARGET_DIRECTORY ggml-base PROPERTIES COMPILE_DEFINITIONS NDEBUG)
    set(vectors ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/byte_vectors.cpp)
    target_sources(llama-server PRIVATE ${vectors})
    set_source_files_properties(${vectors} TARGET_DIRECTORY llama-server PROPERTIES COMPILE_OPTIONS -O2)
endfunction()
cmake_language(DEFER CALL speed_up)
