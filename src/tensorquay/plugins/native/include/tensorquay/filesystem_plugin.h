/* The C interface of a filesystem plugin.
 *
 * A plugin is a shared library that exports TF_InitPlugin. The names and the layout are those of
 * TensorFlow's modular filesystems, so one binary serves tensorquay and TensorFlow. Link against
 * neither: whichever of them loads the plugin supplies the status functions.
 *
 * Memory.  The host owns handles, statuses, paths and buffers; a path or a buffer lasts for one
 *   call. Whatever the plugin hands over (the scheme array, scheme names, tables, listings,
 *   translated names) it allocates, and the host releases it with plugin_memory_free.
 * Errors.  A status arrives as TF_OK. After a failed init or new_*, no cleanup follows.
 * Threads. Filesystem operations and reads come from many threads at once. Calls on one
 *   writable file never overlap.
 * Growth.  A new member goes after all the others, and the host reads no further than the size
 *   that the plugin states. A null member is absent.
 */
#ifndef TENSORQUAY_FILESYSTEM_PLUGIN_H
#define TENSORQUAY_FILESYSTEM_PLUGIN_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define TQ_EXPORT __attribute__((visibility("default")))

/* ---- Statuses, supplied by the host ---- */

typedef enum TF_Code {
  TF_OK = 0,
  TF_CANCELLED = 1,
  TF_UNKNOWN = 2,
  TF_INVALID_ARGUMENT = 3,
  TF_DEADLINE_EXCEEDED = 4,
  TF_NOT_FOUND = 5,
  TF_ALREADY_EXISTS = 6,
  TF_PERMISSION_DENIED = 7,
  TF_RESOURCE_EXHAUSTED = 8,
  TF_FAILED_PRECONDITION = 9,
  TF_ABORTED = 10,
  TF_OUT_OF_RANGE = 11,
  TF_UNIMPLEMENTED = 12,
  TF_INTERNAL = 13,
  TF_UNAVAILABLE = 14,
  TF_DATA_LOSS = 15,
  TF_UNAUTHENTICATED = 16
} TF_Code;

typedef struct TF_Status TF_Status;

TQ_EXPORT TF_Status* TF_NewStatus(void);
TQ_EXPORT void TF_DeleteStatus(TF_Status* status);
/* The message is copied. */
TQ_EXPORT void TF_SetStatus(TF_Status* status, TF_Code code, const char* message);
/* Chooses the code from an errno value, and words the message as "context: strerror". */
TQ_EXPORT void TF_SetStatusFromIOError(TF_Status* status, int error_number, const char* context);
TQ_EXPORT TF_Code TF_GetCode(const TF_Status* status);
/* Valid until the status is next set or is deleted. */
TQ_EXPORT const char* TF_Message(const TF_Status* status);

/* ---- Handles: the host's struct around one pointer that is the plugin's to use ---- */

typedef struct TF_Filesystem {
  void* plugin_filesystem;
} TF_Filesystem;

typedef struct TF_RandomAccessFile {
  void* plugin_file;
} TF_RandomAccessFile;

typedef struct TF_WritableFile {
  void* plugin_file;
} TF_WritableFile;

typedef struct TF_ReadOnlyMemoryRegion {
  void* plugin_memory_region;
} TF_ReadOnlyMemoryRegion;

typedef struct TF_FileStatistics {
  int64_t length;
  int64_t mtime_nsec; /* 0 if unknown; tensorquay then cannot notice a change under a reader */
  bool is_directory;
} TF_FileStatistics;

/* ---- The four tables ---- */

typedef struct TF_RandomAccessFileOps {
  /* Required. */
  void (*cleanup)(TF_RandomAccessFile* file);
  /* Returns the bytes read, or -1 on failure. Fewer than n, at the end, is TF_OUT_OF_RANGE. */
  int64_t (*read)(const TF_RandomAccessFile* file, uint64_t offset, size_t n, char* buffer,
                  TF_Status* status);
} TF_RandomAccessFileOps;

typedef struct TF_WritableFileOps {
  /* Required. It also comes without a close before it, when a write is given up. */
  void (*cleanup)(TF_WritableFile* file);
  /* Takes all n bytes, which may be 0. Taking fewer is TF_RESOURCE_EXHAUSTED. */
  void (*append)(const TF_WritableFile* file, const char* buffer, size_t n, TF_Status* status);
  /* The length of the file so far, or -1 on failure. */
  int64_t (*tell)(const TF_WritableFile* file, TF_Status* status);
  /* Lets readers see what was appended. If absent, it succeeds. */
  void (*flush)(const TF_WritableFile* file, TF_Status* status);
  /* As flush, and waits for stable storage. If absent, flush is called. */
  void (*sync)(const TF_WritableFile* file, TF_Status* status);
  /* Flushes and ends the file. This is the last chance to report a failed write. */
  void (*close)(const TF_WritableFile* file, TF_Status* status);
} TF_WritableFileOps;

/* All are required. A region still in use at exit gets no cleanup, and must stay readable. */
typedef struct TF_ReadOnlyMemoryRegionOps {
  void (*cleanup)(TF_ReadOnlyMemoryRegion* region);
  const void* (*data)(const TF_ReadOnlyMemoryRegion* region);
  uint64_t (*length)(const TF_ReadOnlyMemoryRegion* region);
} TF_ReadOnlyMemoryRegionOps;

/* A path is what translate_name made of the URI. A missing path, or parent, is TF_NOT_FOUND. A
 * directory where a file is needed, the reverse, or a parent that is a file, is
 * TF_FAILED_PRECONDITION. Members marked "default" are derived from the others if absent; any
 * other absent member gives TF_UNIMPLEMENTED. */
typedef struct TF_FilesystemOps {
  /* Required. tensorquay calls it on the scheme's first use, once in each process. */
  void (*init)(TF_Filesystem* filesystem, TF_Status* status);
  /* Required. tensorquay calls it once, at exit, after the cleanup of every file. */
  void (*cleanup)(TF_Filesystem* filesystem);

  void (*new_random_access_file)(const TF_Filesystem* filesystem, const char* path,
                                 TF_RandomAccessFile* file, TF_Status* status);
  /* Creates the file, or empties it. */
  void (*new_writable_file)(const TF_Filesystem* filesystem, const char* path,
                            TF_WritableFile* file, TF_Status* status);
  /* Creates the file, or keeps its content. */
  void (*new_appendable_file)(const TF_Filesystem* filesystem, const char* path,
                              TF_WritableFile* file, TF_Status* status);
  /* An empty file is TF_INVALID_ARGUMENT. */
  void (*new_read_only_memory_region_from_file)(const TF_Filesystem* filesystem, const char* path,
                                                TF_ReadOnlyMemoryRegion* region,
                                                TF_Status* status);

  /* TF_ALREADY_EXISTS if anything has that name. */
  void (*create_dir)(const TF_Filesystem* filesystem, const char* path, TF_Status* status);
  /* Default. The directory may exist already. */
  void (*recursively_create_dir)(const TF_Filesystem* filesystem, const char* path,
                                 TF_Status* status);
  void (*delete_file)(const TF_Filesystem* filesystem, const char* path, TF_Status* status);
  /* TF_FAILED_PRECONDITION unless it is empty. */
  void (*delete_dir)(const TF_Filesystem* filesystem, const char* path, TF_Status* status);
  /* Default. Goes on past failures and counts what remains; an unreadable root is one directory. */
  void (*delete_recursively)(const TF_Filesystem* filesystem, const char* path,
                             uint64_t* undeleted_files, uint64_t* undeleted_dirs,
                             TF_Status* status);
  /* Default. Replaces the target in one step: tensorquay publishes every file with it. */
  void (*rename_file)(const TF_Filesystem* filesystem, const char* source, const char* target,
                      TF_Status* status);
  /* Default. Replaces the target. */
  void (*copy_file)(const TF_Filesystem* filesystem, const char* source, const char* target,
                    TF_Status* status);

  /* TF_OK if there is a file or a directory. */
  void (*path_exists)(const TF_Filesystem* filesystem, const char* path, TF_Status* status);
  /* Default. True if all exist. Unless statuses is null, it has one entry for each path. */
  bool (*paths_exist)(const TF_Filesystem* filesystem, char** paths, int count,
                      TF_Status** statuses);
  void (*stat)(const TF_Filesystem* filesystem, const char* path, TF_FileStatistics* statistics,
               TF_Status* status);
  /* Default. Hosts go by the status alone, so a file must give TF_FAILED_PRECONDITION. */
  bool (*is_directory)(const TF_Filesystem* filesystem, const char* path, TF_Status* status);
  /* Default. */
  int64_t (*get_file_size)(const TF_Filesystem* filesystem, const char* path, TF_Status* status);
  /* Default: drops "scheme://host" and tidies the rest. It must not return null. */
  char* (*translate_name)(const TF_Filesystem* filesystem, const char* uri);
  /* Hands over an array of bare names and returns its length, or returns -1 on failure. */
  int (*get_children)(const TF_Filesystem* filesystem, const char* path, char*** names,
                      TF_Status* status);
  /* Default. As get_children, but the pattern and the results are full URIs. */
  int (*get_matching_paths)(const TF_Filesystem* filesystem, const char* pattern, char*** uris,
                            TF_Status* status);
  /* Default. */
  void (*flush_caches)(const TF_Filesystem* filesystem);

  /* TensorFlow's six transaction and five configuration members. Leave them null. */
  void (*reserved[11])(void);
} TF_FilesystemOps;

/* ---- Registration ---- */

/* One scheme. The filesystem table is required, and so is the table of each kind of file that it
 * can open. A host refuses another ABI number, and warns of another API number. */
typedef struct TF_FilesystemPluginOps {
  char* scheme;
  int filesystem_ops_abi;
  int filesystem_ops_api;
  size_t filesystem_ops_size;
  TF_FilesystemOps* filesystem_ops;
  int random_access_file_ops_abi;
  int random_access_file_ops_api;
  size_t random_access_file_ops_size;
  TF_RandomAccessFileOps* random_access_file_ops;
  int writable_file_ops_abi;
  int writable_file_ops_api;
  size_t writable_file_ops_size;
  TF_WritableFileOps* writable_file_ops;
  int read_only_memory_region_ops_abi;
  int read_only_memory_region_ops_api;
  size_t read_only_memory_region_ops_size;
  TF_ReadOnlyMemoryRegionOps* read_only_memory_region_ops;
} TF_FilesystemPluginOps;

typedef struct TF_FilesystemPluginInfo {
  size_t num_schemes;
  TF_FilesystemPluginOps* ops;
  void* (*plugin_memory_allocate)(size_t size);
  void (*plugin_memory_free)(void* memory);
} TF_FilesystemPluginInfo;

enum { TQ_PLUGIN_ABI = 0, TQ_PLUGIN_API = 0 };

/* States the versions and the table sizes that the plugin is being compiled with. */
static inline void TF_SetFilesystemVersionMetadata(TF_FilesystemPluginOps* ops) {
  ops->filesystem_ops_abi = ops->random_access_file_ops_abi = TQ_PLUGIN_ABI;
  ops->writable_file_ops_abi = ops->read_only_memory_region_ops_abi = TQ_PLUGIN_ABI;
  ops->filesystem_ops_api = ops->random_access_file_ops_api = TQ_PLUGIN_API;
  ops->writable_file_ops_api = ops->read_only_memory_region_ops_api = TQ_PLUGIN_API;
  ops->filesystem_ops_size = sizeof *ops->filesystem_ops;
  ops->random_access_file_ops_size = sizeof *ops->random_access_file_ops;
  ops->writable_file_ops_size = sizeof *ops->writable_file_ops;
  ops->read_only_memory_region_ops_size = sizeof *ops->read_only_memory_region_ops;
}

/* The plugin defines this, and fills in all of `info`. Leave connections and threads to init. */
TQ_EXPORT void TF_InitPlugin(TF_FilesystemPluginInfo* info);

#ifdef __cplusplus
}
#endif

#endif
