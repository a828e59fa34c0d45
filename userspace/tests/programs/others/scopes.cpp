// Inlined functions that have identical names and no DW_AT_linkage_name from GCC.
#include "../work.h"

#define INLINED __attribute__((always_inline))

namespace {
struct Parser { INLINED void run() { FAULT(); } };
struct Printer { INLINED void run() { FAULT(); } };
}
static inline INLINED void step(int) { FAULT(); }
static inline INLINED void step(double) { FAULT(); }

NOINLINE void all()
{
    auto first = []() INLINED { FAULT(); };
    auto second = []() INLINED { FAULT(); };
    WHILE_WORKING {
        Parser().run();
        Printer().run();
        step(1);
        step(1.0);
        first();
        second();
    }
}

int main() { all(); }
