// Inlined functions that share their names, and to which gcc gives no linkage name.
#include "../work.h"

#define INLINED __attribute__((always_inline))

namespace {
struct Parser { INLINED void run() { COUNT(100000); } };
struct Printer { INLINED void run() { COUNT(100000); } };
}
static inline INLINED void step(int) { COUNT(100000); }
static inline INLINED void step(double) { COUNT(100000); }

FUNCTION void all()
{
    auto first = []() INLINED { COUNT(100000); };
    auto second = []() INLINED { COUNT(100000); };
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
