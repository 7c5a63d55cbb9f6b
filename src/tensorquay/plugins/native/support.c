/* What plugins import from TensorFlow's framework library, for when tensorquay is their host. */

#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "tensorquay/filesystem_plugin.h"

static _Noreturn void die(const char* reason, const char* detail) {
  fprintf(stderr, "tensorquay: %s%s\n", reason, detail);
  abort();
}

/* For functions whose signatures leave no way to fail. */
static void* allocate(size_t size) {
  void* memory = calloc(1, size);
  if (!memory) die("out of memory in a native plugin", "");
  return memory;
}

/* ---- Statuses ---- */

struct TF_Status {
  TF_Code code;
  char* message;
};

TF_Status* TF_NewStatus(void) { return allocate(sizeof(TF_Status)); }

void TF_DeleteStatus(TF_Status* status) {
  if (status) free(status->message);
  free(status);
}

void TF_SetStatus(TF_Status* status, TF_Code code, const char* message) {
  char* copy = code != TF_OK && message ? strdup(message) : NULL; /* it may be the old message */
  free(status->message);
  status->code = code;
  status->message = copy;
}

TF_Code TF_GetCode(const TF_Status* status) { return status->code; }

const char* TF_Message(const TF_Status* status) { return status->message ? status->message : ""; }

static TF_Code code_of(int error_number) {
  static const struct {
    TF_Code code;
    int numbers[10]; /* ends with 0 */
  } groups[] = {
      {TF_CANCELLED, {ECANCELED}},
      {TF_INVALID_ARGUMENT, {EINVAL, ENAMETOOLONG, E2BIG, EFAULT, EILSEQ, ESPIPE}},
      {TF_DEADLINE_EXCEEDED, {ETIMEDOUT}},
      {TF_NOT_FOUND, {ENOENT, ENODEV, ENXIO}},
      {TF_ALREADY_EXISTS, {EEXIST}},
      {TF_PERMISSION_DENIED, {EACCES, EPERM, EROFS}},
      {TF_RESOURCE_EXHAUSTED, {ENOSPC, EDQUOT, EFBIG, EMFILE, EMLINK, ENFILE, ENOBUFS, ENOMEM}},
      {TF_FAILED_PRECONDITION, {EISDIR, ENOTDIR, ENOTEMPTY, EBADF, EBUSY, ELOOP, EPIPE, ETXTBSY}},
      {TF_ABORTED, {EDEADLK, ESTALE}},
      {TF_OUT_OF_RANGE, {EOVERFLOW, ERANGE}},
      {TF_UNIMPLEMENTED, {ENOSYS, ENOTSUP, EXDEV}},
      {TF_UNAVAILABLE,
       {EAGAIN, EINTR, ECONNABORTED, ECONNREFUSED, ECONNRESET, EHOSTDOWN, EHOSTUNREACH, ENETDOWN,
        ENETUNREACH}},
  };
  for (size_t i = 0; i < sizeof groups / sizeof *groups; i++)
    for (const int* number = groups[i].numbers; *number; number++)
      if (*number == error_number) return groups[i].code;
  return error_number ? TF_UNKNOWN : TF_OK;
}

void TF_SetStatusFromIOError(TF_Status* status, int error_number, const char* context) {
  char* message;
  errno = error_number;
  if (asprintf(&message, "%s: %m", context ? context : "") < 0) message = NULL;
  TF_SetStatus(status, code_of(error_number), message);
  free(message);
}

/* ---- Logging, under TensorFlow's environment variables ---- */

enum { LOG_WARNING = 1, LOG_FATAL = 3 };

static int setting(const char* name, int fallback) {
  const char* text = getenv(name);
  return text ? atoi(text) : fallback;
}

static void log_line(const char* format, va_list arguments) {
  char line[1024];
  vsnprintf(line, sizeof line, format, arguments);
  size_t length = strlen(line);
  while (length && line[length - 1] == '\n') line[--length] = '\0';
  for (char* c = line; *c; c++)
    if ((unsigned char)*c < ' ') *c = ' '; /* file names must not drive the terminal */
  fprintf(stderr, "native plugin: %s\n", line);
}

TQ_EXPORT void TF_Log(int level, const char* format, ...) {
  if (level < LOG_FATAL && level < setting("TF_CPP_MIN_LOG_LEVEL", LOG_WARNING)) return;
  va_list arguments;
  va_start(arguments, format);
  log_line(format, arguments);
  va_end(arguments);
  if (level >= LOG_FATAL) die("a native plugin reported a fatal error", "");
}

TQ_EXPORT void TF_VLog(int level, const char* format, ...) {
  if (level > setting("TF_CPP_MAX_VLOG_LEVEL", 0)) return;
  va_list arguments;
  va_start(arguments, format);
  log_line(format, arguments);
  va_end(arguments);
}

/* ---- Threads, time and temporary names ---- */

typedef struct TF_ThreadOptions {
  size_t stack_size; /* 0 is the system's choice */
  size_t guard_size;
  int numa_node; /* a hint, which is not taken */
} TF_ThreadOptions;

typedef struct TF_Thread {
  pthread_t id;
  void (*work)(void*);
  void* argument;
} TF_Thread;

static void* run_thread(void* opaque) {
  TF_Thread* thread = opaque;
  thread->work(thread->argument);
  return NULL;
}

TQ_EXPORT void TF_DefaultThreadOptions(TF_ThreadOptions* options) {
  *options = (TF_ThreadOptions){.numa_node = -1};
}

TQ_EXPORT TF_Thread* TF_StartThread(const TF_ThreadOptions* options, const char* name,
                                    void (*work)(void*), void* argument) {
  TF_Thread* thread = allocate(sizeof *thread);
  thread->work = work;
  thread->argument = argument;
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  if (options->stack_size) pthread_attr_setstacksize(&attributes, options->stack_size);
  if (options->guard_size) pthread_attr_setguardsize(&attributes, options->guard_size);
  if (pthread_create(&thread->id, &attributes, run_thread, thread))
    die("cannot start a native plugin's thread ", name);
  pthread_attr_destroy(&attributes);
  return thread;
}

TQ_EXPORT void TF_JoinThread(TF_Thread* thread) {
  pthread_join(thread->id, NULL);
  free(thread);
}

TQ_EXPORT uint64_t TF_NowSeconds(void) { return (uint64_t)time(NULL); }

/* Creates the file too, so that nobody else can take the name. Null on failure. */
TQ_EXPORT char* TF_GetTempFileName(const char* extension) {
  const char* directory = getenv("TMPDIR");
  if (!directory || !*directory) directory = P_tmpdir;
  const char* dot = *extension ? "." : "";
  char* name;
  if (asprintf(&name, "%s/tensorquay-XXXXXX%s%s", directory, dot, extension) < 0) return NULL;
  int descriptor = mkstemps(name, (int)(strlen(dot) + strlen(extension)));
  if (descriptor < 0) {
    free(name);
    return NULL;
  }
  close(descriptor);
  return name;
}

/* ---- C++ internals that tensorflow-io must bind in order to load ----
 *
 * Their results are C++ objects that C cannot build, and they have no way to report failure. Any
 * value returned would be invented, so a call ends the process and says why. */

#define LOAD_ONLY(symbol)                                                               \
  TQ_EXPORT void symbol(void) {                                                         \
    die("this scheme of the plugin works only inside TensorFlow: it called ", #symbol); \
  }

LOAD_ONLY(_ZN3tsl2io7DirnameESt17basic_string_viewIcSt11char_traitsIcEE)
LOAD_ONLY(_ZN3tsl2io8ParseURIESt17basic_string_viewIcSt11char_traitsIcEEPS4_S5_S5_)
LOAD_ONLY(_ZN3tsl5mutex4lockEv)
LOAD_ONLY(_ZN3tsl5mutex6unlockEv)
LOAD_ONLY(_ZN3tsl5mutexC1Ev)
LOAD_ONLY(_ZN3tsl7strings22FastUInt64ToBufferLeftEmPc)
LOAD_ONLY(_ZN3tsl7strings6StrCatB5cxx11ERKNS0_8AlphaNumE)
LOAD_ONLY(_ZN3tsl7strings6StrCatB5cxx11ERKNS0_8AlphaNumES3_)
LOAD_ONLY(_ZN3tsl7strings6StrCatB5cxx11ERKNS0_8AlphaNumES3_S3_)
LOAD_ONLY(_ZN3tsl7strings6StrCatB5cxx11ERKNS0_8AlphaNumES3_S3_S3_)
LOAD_ONLY(
    _ZN3tsl7strings8internal9CatPiecesB5cxx11ESt16initializer_listISt17basic_string_viewIcSt11char_traitsIcEEE)
LOAD_ONLY(_ZN3tsl8internal10LogMessage16VmoduleActivatedEPKci)
LOAD_ONLY(_ZN3tsl8internal10LogMessageC1EPKcii)
LOAD_ONLY(_ZN3tsl8internal10LogMessageD1Ev)
LOAD_ONLY(_ZN3tsl8internal15LogMessageFatalC1EPKci)
LOAD_ONLY(_ZN3tsl8internal15LogMessageFatalD1Ev)
LOAD_ONLY(_ZN3tsl8str_util10StartsWithESt17basic_string_viewIcSt11char_traitsIcEES4_)
LOAD_ONLY(_ZN3tsl8str_util13ConsumePrefixEPSt17basic_string_viewIcSt11char_traitsIcEES4_)
LOAD_ONLY(_ZN3tsl8str_util8EndsWithESt17basic_string_viewIcSt11char_traitsIcEES4_)
