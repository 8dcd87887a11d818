// Runs every task of one launch of `kernel`, for arm_emulator.py.
// It reads a header and the launch's memory from standard input, and writes the memory to standard output.

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum { WORDS = 41 };  // The scratch memory, and more arguments than any kernel has.

// As in program.py, a kernel ignores the arguments that it has no use for.
void kernel();

#define FIVE(at) (at)[0], (at)[1], (at)[2], (at)[3], (at)[4]
#define TWENTY(at) FIVE(at), FIVE(at + 5), FIVE(at + 10), FIVE(at + 15)

int main(void) {
  struct {
    int64_t bytes, tasks, pointers;  // A set bit of `pointers` marks a word as an offset into the memory.
    int64_t words[WORDS];
  } launch;
  if (fread(&launch, sizeof launch, 1, stdin) != 1) return 1;
  char *memory = aligned_alloc(64, launch.bytes);
  if (fread(memory, launch.bytes, 1, stdin) != 1) return 1;
  for (int i = 0; i < WORDS; i++)
    if (launch.pointers >> i & 1) launch.words[i] += (int64_t)memory;
  for (int64_t task = 0; task < launch.tasks; task++)
    kernel(task, launch.words[0], TWENTY(launch.words + 1), TWENTY(launch.words + 21));
  return fwrite(memory, launch.bytes, 1, stdout) != 1;
}
