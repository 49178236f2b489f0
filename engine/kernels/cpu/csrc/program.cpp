// Runs a list of operations inside one parallel region, so that a whole step can cost Python a single call.
#include "attention.h"
#include "barrier.h"
#include "checksum.h"
#include "experts.h"
#include "filter.h"
#include "linear.h"
#include "lora.h"
#include "operators.h"
#include "penalties.h"
#include "recurrent.h"

// A copy of every file of this folder, between zero bytes, by which build_files.py tells an out-of-date build.
// The path is from the repository's root, where setup.py compiles.
asm(R"(
.pushsection .rodata
.irp name, attention.h, barrier.h, checksum.h, experts.h, filter.h, integer.h, lanes.h, linear.h, lora.h, operators.h, penalties.h, program.cpp, quantized.h, recurrent.h, tile.h
.byte 0
.incbin "engine/kernels/cpu/csrc/\name"
.byte 0
.endr
.popsection
)");

// As engine/kernels/cpu/library.py numbers them. Every field of an operation takes 8 bytes.
enum Code : long {
    LINEAR, ATTENTION, ADD_NORM, GATED, ROTATE_STORE, FILTER, CHECKSUM, CAUSAL_CONV, SCAN, ROUTE, GROUPED_LINEAR, COMBINE,
    LORA, PENALIZE
};

struct Instruction {
    Code code;
    union {
        Linear linear;
        Attention attention;
        AddNorm add_norm;
        Gated gated;
        RotateStore rotate_store;
        Filter filter;
        Checksum checksum;
        CausalConv causal_conv;
        Scan scan;
        Route route;
        GroupedLinear grouped_linear;
        Combine combine;
        Lora lora;
        Penalize penalize;
        long fields[31];
    };
};
static_assert(sizeof(Instruction) == 32 * 8);

extern "C" __attribute__((visibility("default"))) void run_program(const Instruction* program, int count, int threads) {
    Barrier barrier;
#pragma omp parallel num_threads(threads)
    for (const Instruction* next = program; next < program + count; next++) {
        switch (next->code) {
            case LINEAR: run(next->linear); break;
            case ATTENTION: run(next->attention); break;
            case ADD_NORM: run(next->add_norm); break;
            case GATED: run(next->gated); break;
            case ROTATE_STORE: run(next->rotate_store); break;
            case FILTER: run(next->filter); break;
            case CHECKSUM: run(next->checksum); break;
            case CAUSAL_CONV: run(next->causal_conv); break;
            case SCAN: run(next->scan); break;
            case ROUTE: run(next->route); break;
            case GROUPED_LINEAR: run(next->grouped_linear); break;
            case COMBINE: run(next->combine); break;
            case LORA: run(next->lora); break;
            case PENALIZE: run(next->penalize); break;
        }
        barrier.wait(omp_get_num_threads());  // after the last one too, so that nobody waits at OpenMP's own
    }
}
