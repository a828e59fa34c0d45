// Demo workload: a toy search engine whose threads parse and rank documents and share one index. The first
// argument is each worker's CPU time in milliseconds. A second one adds a pool of idle threads.
#include <algorithm>
#include <cmath>
#include <map>
#include <mutex>
#include <pthread.h>
#include <random>
#include <string>
#include <thread>
#include <unistd.h>
#include <vector>

#define NOINLINE __attribute__((noipa))

namespace search {
using Words = std::vector<std::string>;

NOINLINE std::string fetch(std::minstd_rand &random)
{
    std::string text;
    while (text.size() < 40000)
        text += "word" + std::to_string(random() % 3000) + ' ';
    return text;
}

NOINLINE Words tokenize(const std::string &text)
{
    Words words;
    for (size_t start = 0, end; (end = text.find(' ', start)) != text.npos; start = end + 1)
        words.push_back(text.substr(start, end - start));
    return words;
}

NOINLINE double score(const Words &words)
{
    double sum = 0;
    for (int pass = 0; pass < 12; pass++)
        for (const std::string &word : words)
            for (char letter : word)
                sum = sum * 0.999 + std::sqrt(letter + pass); // the hot line of <score>
    return sum;
}

class Index {
    std::mutex lock;
    std::map<std::string, int> counts;

public:
    NOINLINE void add(const Words &words)
    {
        std::lock_guard held(lock);
        for (const std::string &word : words)
            counts[word]++;
    }

    // Every worker stalls while this holds the lock.
    NOINLINE void flush()
    {
        std::lock_guard held(lock);
        std::this_thread::sleep_for(std::chrono::milliseconds(150));
        counts.clear();
    }
};

NOINLINE void work(Index &index, const char *name, bool ranks, long milliseconds)
{
    pthread_setname_np(pthread_self(), name);
    std::minstd_rand random;
    timespec used{};
    while (used.tv_sec * 1000 + used.tv_nsec / 1000000 < milliseconds) {
        Words words = tokenize(fetch(random));
        if (ranks)
            score(words);
        else
            std::sort(words.begin(), words.end());
        index.add(words);
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
        clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
    }
}

NOINLINE void await_queries()
{
    pthread_setname_np(pthread_self(), "pool");
    pause();
}
} // namespace search

int main(int argc, char **argv)
{
    long milliseconds = std::stol(argv[1]);
    search::Index index;
    for (int count = 0; argc == 3 && count < 2; count++)
        std::thread(search::await_queries).detach();
    std::thread parser(search::work, std::ref(index), "parser", false, milliseconds);
    std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds / 3));
    std::thread ranker(search::work, std::ref(index), "ranker", true, milliseconds);
    std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds / 2));
    index.flush();
    parser.join();
    ranker.join();
}
