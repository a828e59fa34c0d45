/* The workload of `make demo` and the guide: generates, sorts and counts random words, for 3 CPU
 * seconds or for as many texts as its argument says. It is built with -O2 and no frame pointers, as
 * most programs are. -DPALINDROMES adds a feature that makes it slower. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define NOINLINE __attribute__((noipa))
enum { WORDS = 20000, MAX_LENGTH = 7 };
static char text[WORDS][MAX_LENGTH + 1];

static inline unsigned next_random(void)
{
    static unsigned state = 1;
    state = state * 1664525 + 1013904223;
    return state >> 24;
}

NOINLINE static void make_word(char *word)
{
    unsigned length = 2 + next_random() % (MAX_LENGTH - 1);
    for (unsigned i = 0; i < length; i++)
        word[i] = "etaoin"[next_random() % 6];
    word[length] = 0;
}

NOINLINE static void write_text(void)
{
    for (int i = 0; i < WORDS; i++)
        make_word(text[i]);
}

NOINLINE static int by_length_and_letters(const void *a, const void *b)
{
    int longer = (int)strlen(a) - (int)strlen(b);
    return longer ? longer : strcmp(a, b);
}

NOINLINE static int count_distinct(void)
{
    qsort(text, WORDS, sizeof *text, by_length_and_letters);
    int distinct = 1;
    for (int i = 1; i < WORDS; i++)
        distinct += strcmp(text[i - 1], text[i]) != 0;
    return distinct;
}

#ifdef PALINDROMES
NOINLINE static int count_palindromes(void)
{
    int count = 0;
    for (int i = 0; i < WORDS; i++) {
        int length = strlen(text[i]);
        for (int from = 0; from < length; from++)
            for (int to = from + 1; to < length; to++) {
                int left = from, right = to;
                while (left < right && text[i][left] == text[i][right])
                    left++, right--;
                count += left >= right;
            }
    }
    return count;
}
#endif

int main(int argc, char **argv)
{
    int distinct = 0;
    for (int i = 0; argc > 1 ? i < atoi(argv[1]) : clock() < 3 * CLOCKS_PER_SEC; i++) {
        write_text();
        distinct = count_distinct();
#ifdef PALINDROMES
        count_palindromes();
#endif
    }
    printf("%d distinct words in the last text\n", distinct);
}
