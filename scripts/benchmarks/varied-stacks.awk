# Generates the varied-stacks workload: a C program whose stacks are as varied as a large application's.
#
# It has `layers` layers of 50 functions. Each usually calls one fixed function in the next layer, and 2% of the time
# one of three others; low-numbered functions are called more often. A walk descends to a depth of 20 to 40 and spins
# there. A round is 40 walks, about a million instructions.
function random() { seed = seed * 48271 % 2147483647; return seed / 2147483647 }
function callee(layer) { return sprintf("f%d_%d(depth)", layer + 1, 50 * random() ^ 2) }

BEGIN {
    print "#include \"timed.h\""
    print "static unsigned long long state = 1;"
    print "#define DRAW(n) ((state = state * 6364136223846793005ULL + 1442695040888963407ULL) >> 33) % (n)"
    for (layer = layers - 1; layer >= 0; layer--) {
        for (i = 0; i < 50; i++) {
            printf "NOIPA void f%d_%d(int depth) {\n", layer, i
            work = sprintf("WORK(%d);", 1000 + 7000 * random())
            if (layer == layers - 1) { print work "}"; continue }
            print "unsigned draw = DRAW(1000);"
            print "if (--depth == 0) " work
            print "else if (draw >= 20) " callee(layer) ";"
            print "else if (draw >= 6) " callee(layer) ";"
            print "else if (draw >= 2) " callee(layer) ";"
            print "else " callee(layer) ";}"
        }
    }
    printf "static void (*const roots[])(int) = {"
    for (i = 0; i < 50; i++) printf "f0_%d,", i
    print "};"
    print "static void one_round(int unused) {"
    print "for (int walk = 0; walk < 40; walk++) {"
    print "unsigned among = 1 + DRAW(50), root = DRAW(among);"
    print "roots[root](20 + DRAW(21)); } }"
}
