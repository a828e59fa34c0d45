// Spends its time on one division, in a loop that is inlined into a template.
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <vector>

namespace geo {
static inline __attribute__((always_inline)) unsigned long remainder_of(unsigned long a, unsigned long b) {
    return a % b;
}

template <typename Values> __attribute__((noinline)) unsigned long digest(const Values &values) {
    unsigned long sum = 1;
    for (auto value : values)
        sum = remainder_of(sum * 0x9e3779b97f4a7c15 + 1, value);
    return sum;
}
} // namespace geo

int main(int argc, char **argv) {
    std::vector<unsigned long> values(100000, 1000003);
    unsigned long sum = 0;
    while (clock() < atof(argv[argc - 1]) * CLOCKS_PER_SEC) {
        values[0]++;
        sum += geo::digest(values);
    }
    fprintf(stderr, "%lu\n", sum);
}
