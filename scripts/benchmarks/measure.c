/* measure FILE COMMAND..: appends the command's wall seconds, CPU seconds and peak RSS in MB to FILE.
 * time(1) has a resolution of only 10 ms. */
#include <stdio.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

int main(int argc, char **argv)
{
    struct timespec start, end;
    struct rusage used;
    int status;
    clock_gettime(CLOCK_MONOTONIC, &start);
    if (argc < 3 || fork() == 0) {
        execvp(argv[2], argv + 2);
        _exit(127);
    }
    wait4(-1, &status, 0, &used);
    clock_gettime(CLOCK_MONOTONIC, &end);
    fprintf(fopen(argv[1], "a"), "%f %f %f\n", end.tv_sec - start.tv_sec + (end.tv_nsec - start.tv_nsec) / 1e9,
            used.ru_utime.tv_sec + used.ru_stime.tv_sec + (used.ru_utime.tv_usec + used.ru_stime.tv_usec) / 1e6,
            used.ru_maxrss * 1024 / 1e6);
    return status != 0;
}
