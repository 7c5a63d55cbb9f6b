/* A complete filesystem plugin: disk:///tmp/a is the local file /tmp/a.
 *
 * It has no translate_name, so the host turns each URI into a path. Copying, globbing and the
 * recursive operations are also left to the host.
 */

#define _POSIX_C_SOURCE 200809L
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <tensorquay/filesystem_plugin.h>

/* Reports errno if a system call failed, and says whether it did. */
static bool failed(long result, const char* context, TF_Status* status) {
  if (result < 0) TF_SetStatusFromIOError(status, errno, context);
  return result < 0;
}

/* Opens a file, never a directory; returns -1 on failure. */
static int open_file(const char* path, int flags, struct stat* about, TF_Status* status) {
  int descriptor = open(path, flags | O_CLOEXEC, 0666);
  if (failed(descriptor, path, status)) return -1;
  if (!failed(fstat(descriptor, about), path, status)) {
    if (!S_ISDIR(about->st_mode)) return descriptor;
    TF_SetStatusFromIOError(status, EISDIR, path);
  }
  close(descriptor);
  return -1;
}

/* ---- Open files: the handle points to a descriptor ---- */

static int* new_descriptor(const char* path, int flags, TF_Status* status) {
  struct stat about;
  int* descriptor = malloc(sizeof *descriptor);
  if (!descriptor) {
    TF_SetStatusFromIOError(status, ENOMEM, path);
  } else if ((*descriptor = open_file(path, flags, &about, status)) < 0) {
    free(descriptor);
    descriptor = NULL;
  }
  return descriptor;
}

static void delete_descriptor(int* descriptor) {
  if (*descriptor >= 0) close(*descriptor);
  free(descriptor);
}

static void reader_cleanup(TF_RandomAccessFile* file) { delete_descriptor(file->plugin_file); }

static int64_t reader_read(const TF_RandomAccessFile* file, uint64_t offset, size_t n, char* buffer,
                           TF_Status* status) {
  int descriptor = *(int*)file->plugin_file;
  size_t done = 0;
  while (done < n) {
    ssize_t count = pread(descriptor, buffer + done, n - done, (off_t)(offset + done));
    if (count < 0 && errno == EINTR) continue;
    if (failed(count, "read", status)) return -1;
    if (count == 0) {
      TF_SetStatus(status, TF_OUT_OF_RANGE, "end of file");
      break;
    }
    done += (size_t)count;
  }
  return (int64_t)done;
}

static void writer_cleanup(TF_WritableFile* file) { delete_descriptor(file->plugin_file); }

static void writer_append(const TF_WritableFile* file, const char* buffer, size_t n,
                          TF_Status* status) {
  for (size_t done = 0; done < n;) {
    ssize_t count = write(*(int*)file->plugin_file, buffer + done, n - done);
    if (count < 0 && errno == EINTR) continue;
    if (failed(count, "write", status)) return;
    done += (size_t)count;
  }
}

static int64_t writer_tell(const TF_WritableFile* file, TF_Status* status) {
  off_t end = lseek(*(int*)file->plugin_file, 0, SEEK_END);
  return failed(end, "tell", status) ? -1 : end;
}

static void writer_sync(const TF_WritableFile* file, TF_Status* status) {
  failed(fsync(*(int*)file->plugin_file), "sync", status);
}

static void writer_close(const TF_WritableFile* file, TF_Status* status) {
  int* descriptor = file->plugin_file;
  if (*descriptor >= 0) failed(close(*descriptor), "close", status);
  *descriptor = -1;
}

/* ---- Memory regions ---- */

struct mapping {
  void* data;
  size_t length;
};

static void region_cleanup(TF_ReadOnlyMemoryRegion* region) {
  struct mapping* mapping = region->plugin_memory_region;
  munmap(mapping->data, mapping->length);
  free(mapping);
}

static const void* region_data(const TF_ReadOnlyMemoryRegion* region) {
  return ((struct mapping*)region->plugin_memory_region)->data;
}

static uint64_t region_length(const TF_ReadOnlyMemoryRegion* region) {
  return ((struct mapping*)region->plugin_memory_region)->length;
}

/* ---- The filesystem. One with state, such as a client, would create it in init. ---- */

static void disk_init(TF_Filesystem* self, TF_Status* status) { self->plugin_filesystem = NULL; }

static void disk_cleanup(TF_Filesystem* self) {}

static void disk_open_read(const TF_Filesystem* self, const char* path, TF_RandomAccessFile* file,
                           TF_Status* status) {
  file->plugin_file = new_descriptor(path, O_RDONLY, status);
}

static void disk_open_write(const TF_Filesystem* self, const char* path, TF_WritableFile* file,
                            TF_Status* status) {
  file->plugin_file = new_descriptor(path, O_WRONLY | O_CREAT | O_TRUNC, status);
}

static void disk_open_append(const TF_Filesystem* self, const char* path, TF_WritableFile* file,
                             TF_Status* status) {
  file->plugin_file = new_descriptor(path, O_WRONLY | O_CREAT | O_APPEND, status);
}

static void disk_open_region(const TF_Filesystem* self, const char* path,
                             TF_ReadOnlyMemoryRegion* region, TF_Status* status) {
  struct stat about;
  int descriptor = open_file(path, O_RDONLY, &about, status);
  if (descriptor < 0) return;
  struct mapping* mapping = malloc(sizeof *mapping);
  if (mapping) {
    mapping->length = (size_t)about.st_size; /* mmap refuses 0 with EINVAL, as the contract asks */
    mapping->data = mmap(NULL, mapping->length, PROT_READ, MAP_PRIVATE, descriptor, 0);
  }
  if (mapping && mapping->data != MAP_FAILED) {
    region->plugin_memory_region = mapping;
  } else {
    TF_SetStatusFromIOError(status, errno, path);
    free(mapping);
  }
  close(descriptor);
}

static void disk_create_dir(const TF_Filesystem* self, const char* path, TF_Status* status) {
  failed(mkdir(path, 0777), path, status);
}

static void disk_delete_file(const TF_Filesystem* self, const char* path, TF_Status* status) {
  failed(unlink(path), path, status);
}

static void disk_delete_dir(const TF_Filesystem* self, const char* path, TF_Status* status) {
  failed(rmdir(path), path, status);
}

static void disk_rename(const TF_Filesystem* self, const char* source, const char* target,
                        TF_Status* status) {
  failed(rename(source, target), source, status);
}

static void disk_exists(const TF_Filesystem* self, const char* path, TF_Status* status) {
  failed(access(path, F_OK), path, status);
}

static void disk_stat(const TF_Filesystem* self, const char* path, TF_FileStatistics* statistics,
                      TF_Status* status) {
  struct stat about;
  if (failed(stat(path, &about), path, status)) return;
  statistics->length = about.st_size;
  statistics->mtime_nsec = about.st_mtim.tv_sec * INT64_C(1000000000) + about.st_mtim.tv_nsec;
  statistics->is_directory = S_ISDIR(about.st_mode);
}

/* ---- What the host will free: it must come from the allocator named in TF_InitPlugin ---- */

static void* hand_over(const void* data, size_t size) {
  void* copy = malloc(size ? size : 1);
  if (!copy) abort();
  return data ? memcpy(copy, data, size) : copy;
}

static int is_child(const struct dirent* entry) {
  return strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0;
}

static int disk_children(const TF_Filesystem* self, const char* path, char*** names,
                         TF_Status* status) {
  struct dirent** entries;
  int count = scandir(path, &entries, is_child, NULL);
  if (failed(count, path, status)) return -1;
  *names = hand_over(NULL, (size_t)count * sizeof **names);
  for (int i = 0; i < count; i++) {
    (*names)[i] = hand_over(entries[i]->d_name, strlen(entries[i]->d_name) + 1);
    free(entries[i]);
  }
  free(entries);
  return count;
}

static TF_FilesystemPluginOps describe(const char* scheme) {
  static const TF_FilesystemOps filesystem = {
      .init = disk_init,
      .cleanup = disk_cleanup,
      .new_random_access_file = disk_open_read,
      .new_writable_file = disk_open_write,
      .new_appendable_file = disk_open_append,
      .new_read_only_memory_region_from_file = disk_open_region,
      .create_dir = disk_create_dir,
      .delete_file = disk_delete_file,
      .delete_dir = disk_delete_dir,
      .rename_file = disk_rename,
      .path_exists = disk_exists,
      .stat = disk_stat,
      .get_children = disk_children,
  };
  static const TF_RandomAccessFileOps reader = {.cleanup = reader_cleanup, .read = reader_read};
  static const TF_WritableFileOps writer = {
      .cleanup = writer_cleanup,
      .append = writer_append, /* unbuffered, so there is nothing to flush */
      .tell = writer_tell,
      .sync = writer_sync,
      .close = writer_close,
  };
  static const TF_ReadOnlyMemoryRegionOps region = {
      .cleanup = region_cleanup,
      .data = region_data,
      .length = region_length,
  };
  TF_FilesystemPluginOps ops = {
      .scheme = hand_over(scheme, strlen(scheme) + 1),
      .filesystem_ops = hand_over(&filesystem, sizeof filesystem),
      .random_access_file_ops = hand_over(&reader, sizeof reader),
      .writable_file_ops = hand_over(&writer, sizeof writer),
      .read_only_memory_region_ops = hand_over(&region, sizeof region),
  };
  TF_SetFilesystemVersionMetadata(&ops);
  return ops;
}

void TF_InitPlugin(TF_FilesystemPluginInfo* info) {
  TF_FilesystemPluginOps ops = describe("disk");
  info->num_schemes = 1;
  info->ops = hand_over(&ops, sizeof ops);
  info->plugin_memory_allocate = malloc;
  info->plugin_memory_free = free;
}
