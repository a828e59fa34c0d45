/* A slow server with an idle CPU, for the guide. One thread holds a mutex across a slow read, four
 * queue for that mutex, and 32 have no work. It runs for 3 seconds. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <sys/timerfd.h>
#include <unistd.h>

#define NOINLINE __attribute__((noipa))
static pthread_mutex_t cache_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_mutex_t queue_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t has_job = PTHREAD_COND_INITIALIZER;
static volatile long cache;

/* A timer stands in for a backend that takes 200 ms to answer. */
NOINLINE static long fetch_prices(int backend)
{
    long answer;
    timerfd_settime(backend, 0, &(struct itimerspec){.it_value.tv_nsec = 200000000}, NULL);
    return read(backend, &answer, sizeof answer) > 0 ? answer : 0;
}

NOINLINE static void *refresh_cache(void *unused)
{
    for (int backend = timerfd_create(CLOCK_MONOTONIC, 0);; usleep(20000)) {
        pthread_mutex_lock(&cache_lock);
        cache = fetch_prices(backend);
        pthread_mutex_unlock(&cache_lock);
    }
    return unused;
}

NOINLINE static long look_up_price(void)
{
    pthread_mutex_lock(&cache_lock);
    long price = 0;
    for (int i = 0; i < 100000; i++)
        price += cache;
    pthread_mutex_unlock(&cache_lock);
    return price;
}

NOINLINE static void *serve_requests(void *unused)
{
    for (;; usleep(5000))
        look_up_price();
    return unused;
}

NOINLINE static void *await_jobs(void *unused)
{
    pthread_mutex_lock(&queue_lock);
    for (;;)
        pthread_cond_wait(&has_job, &queue_lock);
    return unused;
}

static void start(int count, const char *name, void *(*work)(void *))
{
    for (int i = 1; i <= count; i++) {
        char numbered[16];
        pthread_t thread;
        snprintf(numbered, sizeof numbered, count > 1 ? "%s-%d" : "%s", name, i);
        pthread_create(&thread, NULL, work, NULL);
        pthread_setname_np(thread, numbered);
    }
}

int main(void)
{
    start(32, "pool", await_jobs);
    start(4, "worker", serve_requests);
    start(1, "refresher", refresh_cache);
    sleep(3);
}
