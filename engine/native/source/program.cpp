// Runs a list of operations inside one parallel region, so that a whole step can cost Python a single call.
#include "attention.h"
#include "linear.h"

// As engine/native/library.py numbers them. Every field of an operation takes 8 bytes.
enum Code : long { LINEAR, ATTENTION };

struct Instruction {
    Code code;
    union {
        Linear linear;
        Attention attention;
        long fields[23];
    };
};
static_assert(sizeof(Instruction) == 24 * 8);

extern "C" __attribute__((visibility("default"))) void run_program(const Instruction* program, int count, int threads) {
#pragma omp parallel num_threads(threads)
    for (const Instruction* next = program; next < program + count; next++) {
        if (next > program) {
#pragma omp barrier
        }
        switch (next->code) {
            case LINEAR: run(next->linear); break;
            case ATTENTION: run(next->attention); break;
        }
    }
}
