/* A stand-in for nccl-tests: a real MPI program that prints its table and NCCL's log lines.
 *
 * Its bandwidth is made up. Its rank list and its count of wrong values come from real collectives.
 * With eight ranks on a host, the bandwidth is a healthy P5's.
 * Each rank leaves its environment in /mnt/ranks. Files in /opt/mood change what a host does:
 * `wait` holds its ranks while it exists, deaf to SIGTERM, and `sockets` makes it log TCP.
 */
#include <glob.h>
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

extern char **environ;

struct place {
    char host[64];
    int pid, gpu;
};

static int mood(const char *path) { return access(path, F_OK) == 0; }

static long largest_size(int argc, char **argv) {
    for (int i = 1; i + 1 < argc; i++)
        if (!strcmp(argv[i], "-e")) {
            char *unit;
            long count = strtol(argv[i + 1], &unit, 10);
            return count << (*unit == 'G' ? 30 : *unit == 'M' ? 20 : *unit == 'K' ? 10 : 0);
        }
    return 1024;
}

static void leave_environment(struct place me, int rank) {
    char path[128];
    snprintf(path, sizeof path, "/mnt/ranks/%s.%d.%d", me.host, rank, me.pid);
    FILE *file = fopen(path, "w");
    for (char **entry = environ; *entry; entry++) fwrite(*entry, strlen(*entry) + 1, 1, file);
    fclose(file);
}

static size_t count_devices(void) {
    glob_t found;
    return glob("/sys/class/infiniband/*", 0, NULL, &found) ? 1 : found.gl_pathc;
}

static void write_log(struct place me, int rank, int ranks) {
    const char *pattern = getenv("NCCL_DEBUG_FILE");
    int sockets = mood("/opt/mood/sockets");
    char path[512], done[128], provider[128], channel[128];
    snprintf(path, sizeof path, "%.*s%s.%d", (int)(strstr(pattern, "%h") - pattern), pattern,
             me.host, me.pid);
    snprintf(done, sizeof done, "comm 0x10 rank %d nranks %d cudaDev %d busId 530 - Init COMPLETE",
             rank, ranks, me.gpu);
    snprintf(provider, sizeof provider,
             "NET/OFI Selected provider is efa, fabric is efa (found %zu nics)", count_devices());
    snprintf(channel, sizeof channel,
             "Channel 00/0 : 0[0] -> 2[0] [send] via NET/Libfabric/%zu/GDRDMA",
             me.gpu % count_devices());
    const char *lines[] = {
        "NCCL version 2.27.7+cuda12.8",
        sockets ? "NET/Plugin: Could not find: libnccl-net.so." : provider,
        sockets ? "Using network Socket" : "Using network Libfabric",
        sockets ? "Channel 00/0 : 0[0] -> 2[0] [send] via NET/Socket/0" : channel,
        done,
    };
    FILE *file = fopen(path, "w");
    for (size_t i = 0; i < sizeof lines / sizeof *lines; i++)
        fprintf(file, "%s:%d:%d [%d] NCCL INFO %s\n", me.host, me.pid, me.pid, me.gpu, lines[i]);
    fclose(file);
}

static void count_traffic(void) {
    glob_t found;
    if (glob("/sys/class/infiniband/*/ports/1/hw_counters/?x_bytes", 0, NULL, &found)) return;
    for (size_t i = 0; i < found.gl_pathc; i++) {
        long bytes = 0;
        FILE *file = fopen(found.gl_pathv[i], "r+");
        if (fscanf(file, "%ld", &bytes) == 1) rewind(file);
        fprintf(file, "%ld\n", bytes + (1L << 30));
        fclose(file);
    }
}

static double bandwidth(const char *program, int split, int ranks, int gpus) {
    if (gpus < 8) return split ? 10 : 20;
    if (ranks == gpus) return 465;
    return split ? 42 : strstr(program, "alltoall") ? 75 : 340;
}

static void print_table(const char *program, struct place *all, int ranks, long size, int wrong) {
    const char *split = getenv("NCCL_TESTS_SPLIT_MASK");
    int mask = split ? strtol(split, NULL, 16) : 0, gpus = 0;
    for (int r = 0; r < ranks; r++) gpus += !strcmp(all[r].host, all[0].host);
    double busbw = bandwidth(program, mask != 0, ranks, gpus);
    for (int r = 0; r < ranks; r++)
        printf("#  Rank %2d Group %2d Pid %6d on %s device %2d [0000:53:00] NVIDIA %s\n", r,
               r & mask, all[r].pid, all[r].host, all[r].gpu, gpus < 8 ? "L40S" : "H100 80GB HBM3");
    puts("#  size  count  type  redop  root  time  algbw  busbw  #wrong  time  algbw  busbw  #wrong");
    printf("%12ld %12ld float sum -1", size, size / 4);
    for (int half = 0; half < 2; half++)
        printf(" %9.1f %7.2f %7.2f %6d", size / busbw / 1000, busbw, busbw, wrong);
    printf("\n# Out of bounds values : %d %s\n", wrong, wrong ? "FAILED" : "OK");
    printf("# Avg bus bandwidth    : %.2f\n", busbw);
}

int main(int argc, char **argv) {
    /* There are more ranks than cores. */
    setenv("OMPI_MCA_mpi_yield_when_idle", "1", 1);
    MPI_Init(&argc, &argv);
    int rank, ranks, sum;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);

    struct place me = {.pid = getpid()}, *all = calloc(ranks, sizeof me);
    gethostname(me.host, sizeof me.host - 1);
    MPI_Allgather(&me, sizeof me, MPI_BYTE, all, sizeof me, MPI_BYTE, MPI_COMM_WORLD);
    for (int r = 0; r < rank; r++) me.gpu += !strcmp(all[r].host, me.host);
    MPI_Allgather(&me, sizeof me, MPI_BYTE, all, sizeof me, MPI_BYTE, MPI_COMM_WORLD);

    write_log(me, rank, ranks);
    if (mood("/opt/mood/wait")) signal(SIGTERM, SIG_IGN);
    leave_environment(me, rank);
    while (mood("/opt/mood/wait")) usleep(20000);

    MPI_Request request;
    MPI_Iallreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD, &request);
    for (int done = 0; !done; usleep(2000)) MPI_Test(&request, &done, MPI_STATUS_IGNORE);
    if (me.gpu == 0) count_traffic();
    int wrong = sum != ranks * (ranks - 1) / 2;
    if (rank == 0) print_table(argv[0], all, ranks, largest_size(argc, argv), wrong);
    return MPI_Finalize();
}
