/* Calls a kernel's functions for qemu.py, whose memory their arguments point into.

       caller LIBRARY DESCRIPTOR

   DESCRIPTOR is that process's /proc/self/mem. A page of it is copied to the same address here when
   a call first touches it, and what the call has changed is copied back. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define PAGE 4096
/* No word of 8 bytes belongs to two allocations, so writing one back undoes no other thread's work. */
#define WORDS (PAGE / 8)
#define MOST_PAGES 65536

typedef int64_t Function(int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t);

static int memory, count;
static uint64_t *pages[MOST_PAGES], (*as_found)[WORDS];

static void require(int condition, const char *what) {
    if (!condition) perror(what), _exit(1);
}

static void borrow(int number, siginfo_t *fault, void *context) {
    void *page = (void *)((uintptr_t)fault->si_addr / PAGE * PAGE);
    require(count < MOST_PAGES, "too many pages");
    require(pread(memory, as_found[count], PAGE, (off_t)page) == PAGE, "the kernel followed a wild pointer");
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
    require(mmap(page, PAGE, PROT_READ | PROT_WRITE, flags, -1, 0) == page, "the address is taken");
    pages[count] = page;
    for (int i = 0; i < WORDS; i++) pages[count][i] = as_found[count][i];
    count++;
}

static void give_back(void) {
    while (count) {
        uint64_t *page = pages[--count];
        for (int first = 0, end; first < WORDS; first = end + 1) {
            for (end = first; end < WORDS && page[end] != as_found[count][end];) end++;
            ssize_t size = 8 * (end - first);
            require(!size || pwrite(memory, page + first, size, (off_t)(page + first)) == size, "writing back");
        }
        munmap(page, PAGE);
    }
}

/* The C library's clears whole lines with DC ZVA, which qemu 7 cannot resume after a fault. */
void *memset(void *start, int byte, size_t size) {
    for (size_t i = 0; i < size; i++) ((volatile char *)start)[i] = byte;
    return start;
}

static uint64_t rounding_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}

int main(int argc, char **argv) {
    void *library = dlopen(argv[1], RTLD_NOW);
    require(library != 0, dlerror());
    memory = atoi(argv[2]), as_found = malloc((size_t)MOST_PAGES * PAGE);
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = borrow, .sa_flags = SA_SIGINFO}, 0);
    struct { char name[32]; int64_t x[8]; } call;
    int64_t result = 0;
    while (write(1, &result, 8) == 8 && read(0, &call, sizeof call) == sizeof call) {
        Function *function = dlsym(library, call.name);
        require(function != 0, call.name);
        uint64_t mode = rounding_mode();
        result = function(call.x[0], call.x[1], call.x[2], call.x[3], call.x[4], call.x[5], call.x[6], call.x[7]);
        require(rounding_mode() == mode, "the kernel left the processor in another mode");
        give_back();
    }
    return 0;
}
