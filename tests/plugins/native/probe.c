/* The example plugin, instrumented, with whatever tables a test asks for.
 *
 * PROBE_SCHEMES  Comma-separated names ("-" is null). The edits apply to the first.
 * PROBE_EDITS    Triples of "what table value", such as "size 0 224 null 2 0".
 * PROBE_LOG      A file that gets a line for each event.
 *
 * What is named "stuck" cannot be deleted, and what is named "far" is on another mount.
 *
 * All that the plugin hands over ends where an unreadable page begins, and becomes unreadable when
 * it is freed. So a host that reads past a size, or after a free, or frees with another allocator,
 * crashes.
 */

#define _GNU_SOURCE
#include <dirent.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static void note(const char* event) {
  FILE* log = fopen(getenv("PROBE_LOG") ? getenv("PROBE_LOG") : "/dev/null", "a");
  if (!log) return;
  fprintf(log, "%s\n", event);
  fclose(log);
}

/* ---- The allocator ---- */

enum { SLOTS = 1 << 16, ROOM = 1 << 16, STRIDE = 2 * ROOM };
static char* arena;
static _Atomic size_t used;
static _Atomic long live;

__attribute__((constructor)) static void reserve(void) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  arena = mmap(NULL, (size_t)SLOTS * STRIDE, PROT_NONE, flags, -1, 0);
}

static int is_guarded(void* memory) {
  return (char*)memory >= arena && (char*)memory < arena + (size_t)SLOTS * STRIDE;
}

static void* guarded_allocate(size_t size) {
  char* start = arena + used++ * STRIDE;
  if (size > ROOM || !is_guarded(start) || mprotect(start, ROOM, PROT_READ | PROT_WRITE)) abort();
  live++;
  return start + ROOM - size;
}

static void guarded_free(void* memory) {
  if (!is_guarded(memory)) abort();
  char* start = arena + ((char*)memory - arena) / STRIDE * STRIDE;
  *(volatile char*)start = 0; /* faults if it was freed before */
  mprotect(start, ROOM, PROT_NONE);
  live--;
}

static void either_free(void* memory) { is_guarded(memory) ? guarded_free(memory) : free(memory); }

#undef _POSIX_C_SOURCE
#define malloc guarded_allocate
#define free either_free
#define TF_InitPlugin example_entry_point
#include "../../../examples/c_plugin/disk.c"
#undef TF_InitPlugin

/* ---- Members that report, or misbehave on request ---- */

static void noted_init(TF_Filesystem* self, TF_Status* status) {
  note("init");
  if (getenv("PROBE_FAIL_INIT")) TF_SetStatus(status, TF_UNAUTHENTICATED, "no key");
}

static void noted_cleanup(TF_Filesystem* self) { note("cleanup"); }

static void noted_reader_cleanup(TF_RandomAccessFile* file) {
  note("reader cleanup");
  reader_cleanup(file);
}

static void noted_region_cleanup(TF_ReadOnlyMemoryRegion* region) {
  note("region cleanup");
  region_cleanup(region);
}

static int64_t noted_read(const TF_RandomAccessFile* file, uint64_t offset, size_t n, char* buffer,
                          TF_Status* status) {
  char text[64];
  int entered, resume;
  snprintf(text, sizeof text, "read into %zu", (size_t)buffer);
  note(text);
  if (getenv("PROBE_PAUSE") && sscanf(getenv("PROBE_PAUSE"), "%d %d", &entered, &resume) == 2)
    if (write(entered, "!", 1) != 1 || read(resume, text, 1) != 1) abort();
  if (getenv("PROBE_FAIL_READ")) {
    TF_SetStatus(status, (TF_Code)atoi(getenv("PROBE_FAIL_READ")), "as \x1b[31masked");
    return -1;
  }
  return reader_read(file, offset, n, buffer, status) + !!getenv("PROBE_OVERCLAIM");
}

static void noted_append(const TF_WritableFile* file, const char* buffer, size_t n,
                         TF_Status* status) {
  if (getenv("PROBE_FULL")) return TF_SetStatusFromIOError(status, ENOSPC, "append");
  writer_append(file, buffer, getenv("PROBE_LOSE_BYTES") ? n / 2 : n, status);
}

static void noted_sync(const TF_WritableFile* file, TF_Status* status) { note("sync"); }

/* The size of "/live" is the number of allocations that have not been freed. */
static void noted_stat(const TF_Filesystem* self, const char* path, TF_FileStatistics* statistics,
                       TF_Status* status) {
  if (strcmp(path, "/live") == 0) *statistics = (TF_FileStatistics){.length = live};
  else disk_stat(self, path, statistics, status);
}

static void guarded_delete(const TF_Filesystem* self, const char* path, TF_Status* status) {
  if (strstr(path, "/stuck")) TF_SetStatusFromIOError(status, EACCES, path);
  else disk_delete_file(self, path, status);
}

static void picky_rename(const TF_Filesystem* self, const char* source, const char* target,
                         TF_Status* status) {
  if (strstr(target, "/far") && !strstr(source, ".tq-"))
    TF_SetStatusFromIOError(status, EXDEV, source);
  else disk_rename(self, source, target, status);
}

/* ---- Optional members, for the edit "extras" ---- */

static char* translate(const TF_Filesystem* self, const char* uri) {
  const char* path = strstr(uri, "://") + 3;
  return hand_over(path, strlen(path) + 1);
}

static void copy(const TF_Filesystem* self, const char* source, const char* target,
                 TF_Status* status) {
  note("copy");
  unlink(target);
  failed(link(source, target), source, status);
}

static void delete_recursively(const TF_Filesystem* self, const char* path, uint64_t* files,
                               uint64_t* dirs, TF_Status* status) {
  note("delete_recursively");
  *files = 0;
  *dirs = failed(rmdir(path), path, status);
}

static int match(const TF_Filesystem* self, const char* pattern, char*** uris, TF_Status* status) {
  char* echo = hand_over(pattern, strlen(pattern) + 1);
  *uris = hand_over(&echo, sizeof echo);
  return 1;
}

/* ---- Registration ---- */

struct offered {
  int abi, api;
  size_t size;
  void** slots;
};

static void resize(struct offered* table, size_t size) {
  char* copy = guarded_allocate(size);
  memset(copy, 0xff, size); /* members of the future: calling one would crash */
  memcpy(copy, table->slots, size < table->size ? size : table->size);
  guarded_free(table->slots);
  table->slots = (void**)copy;
  table->size = size;
}

static void edit(TF_FilesystemPluginInfo* info, const char* what, int index, long value) {
  struct offered* table = (struct offered*)&info->ops->filesystem_ops_abi + index;
  if (!strcmp(what, "abi")) table->abi = (int)value;
  else if (!strcmp(what, "api")) table->api = (int)value;
  else if (!strcmp(what, "size") && value) resize(table, (size_t)value);
  else if (!strcmp(what, "size")) table->size = 0;
  else if (!strcmp(what, "null")) table->slots[value] = NULL;
  else if (!strcmp(what, "move")) table->slots[value + 1] = table->slots[value];
  else if (!strcmp(what, "drop")) guarded_free(table->slots), table->slots = NULL;
  else if (!strcmp(what, "clear")) ((void**)info)[value] = NULL;
  else if (!strcmp(what, "extras")) {
    info->ops->filesystem_ops->translate_name = translate;
    info->ops->filesystem_ops->copy_file = copy;
    info->ops->filesystem_ops->delete_recursively = delete_recursively;
    info->ops->filesystem_ops->get_matching_paths = match;
  } else abort();
}

TQ_EXPORT void TF_InitPlugin(TF_FilesystemPluginInfo* info) {
  TF_FilesystemPluginOps all[8];
  size_t count = 0;
  char names[256], what[16];
  snprintf(names, sizeof names, "%s", getenv("PROBE_SCHEMES"));
  for (char* name = strtok(names, ","); name; name = strtok(NULL, ",")) {
    TF_FilesystemPluginOps ops = describe(name);
    if (!strcmp(name, "-")) guarded_free(ops.scheme), ops.scheme = NULL;
    ops.filesystem_ops->init = noted_init;
    ops.filesystem_ops->cleanup = noted_cleanup;
    ops.filesystem_ops->stat = noted_stat;
    ops.filesystem_ops->delete_file = guarded_delete;
    ops.filesystem_ops->rename_file = picky_rename;
    ops.random_access_file_ops->read = noted_read;
    ops.random_access_file_ops->cleanup = noted_reader_cleanup;
    ops.writable_file_ops->append = noted_append;
    ops.writable_file_ops->sync = noted_sync;
    ops.read_only_memory_region_ops->cleanup = noted_region_cleanup;
    all[count++] = ops;
  }
  *info = (TF_FilesystemPluginInfo){count, hand_over(all, count * sizeof *all), guarded_allocate,
                                    guarded_free};
  int index, length;
  long value;
  const char* edits = getenv("PROBE_EDITS") ? getenv("PROBE_EDITS") : "";
  for (; sscanf(edits, "%15s %d %ld%n", what, &index, &value, &length) == 3; edits += length)
    edit(info, what, index, value);
}
