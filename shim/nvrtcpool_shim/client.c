/* One connection for each compile, so that threads and forked children need share nothing. */
#include "shim.h"

#include <endian.h>
#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

#define POLL_MILLISECONDS 10 /* between calls of a program's callback, or looks at the clock */

/* How long a server may be silent, other than while it compiles. It may be suspended. */
#define PATIENCE_MILLISECONDS 10000
#define PATIENCE_AFTER_SILENCE_MILLISECONDS 100
static atomic_bool was_silent;

static int connections;
static pthread_mutex_t connections_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t connection_closed = PTHREAD_COND_INITIALIZER;

static void append(Buffer *buffer, const void *data, size_t size) {
  if (!size) return;
  if (buffer->size + size > buffer->capacity) {
    char *larger = realloc(buffer->data, 2 * (buffer->size + size));
    buffer->failed |= !larger;
    if (!larger) return;
    buffer->data = larger;
    buffer->capacity = 2 * (buffer->size + size);
  }
  memcpy(buffer->data + buffer->size, data, size);
  buffer->size += size;
}

void add_field(Buffer *message, const char *name, const char *text) {
  uint32_t size = htole32(strlen(text));
  append(message, name, strlen(name) + 1);
  append(message, &size, sizeof size);
  append(message, text, strlen(text) + 1);
}

void add_fields(Buffer *message, const Buffer *fields) {
  append(message, fields->data, fields->size);
  message->failed |= fields->failed;
}

bool next_field(const Buffer *message, Field *field) {
  uint32_t size;
  size_t position = field->value ? field->value - message->data + field->size + 1 : 0, left = message->size - position;
  if (position >= message->size) return false;
  field->name = message->data + position;
  field->name_size = strnlen(field->name, left);
  if (field->name_size + 1 + sizeof size > left) return false;
  memcpy(&size, field->name + field->name_size + 1, sizeof size);
  field->value = field->name + field->name_size + 1 + sizeof size;
  field->size = le32toh(size);
  return field->size < left - (field->value - field->name);
}

bool find_field(const Buffer *message, const char *name, Field *field) {
  for (*field = (Field){0}; next_field(message, field);)
    if (!strcmp(field->name, name)) return true;
  return false;
}

static void add_frame(Buffer *stream, const Buffer *message) {
  uint32_t size = htole32(message->size);
  append(stream, &size, sizeof size);
  add_fields(stream, message);
  stream->failed |= message->size > UINT32_MAX;
}

static int64_t milliseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static int64_t new_deadline(void) {
  return milliseconds() + (was_silent ? PATIENCE_AFTER_SILENCE_MILLISECONDS : PATIENCE_MILLISECONDS);
}

/* After a call that failed: waits a little, and says whether to make the call again. */
static bool should_retry(int socket, short event, int64_t deadline) {
  if (errno != EAGAIN && errno != EINTR) return false;
  if (poll(&(struct pollfd){socket, event, 0}, 1, POLL_MILLISECONDS) > 0 || milliseconds() < deadline) return true;
  was_silent = true;
  return false;
}

static bool transfer(int socket, short direction, char *data, size_t size) {
  for (int64_t deadline = new_deadline(); size;) {
    ssize_t count = direction == POLLOUT ? send(socket, data, size, MSG_NOSIGNAL) : recv(socket, data, size, 0);
    if (count > 0)
      data += count, size -= count, deadline = new_deadline();
    else if (!count || !should_retry(socket, direction, deadline))
      return false;
  }
  return true;
}

static bool receive_frame(int socket, Buffer *message) {
  uint32_t size;
  if (!transfer(socket, POLLIN, (char *)&size, sizeof size)) return false;
  free(message->data);
  *message = (Buffer){.data = malloc(le32toh(size)), .size = le32toh(size)};
  return message->data && transfer(socket, POLLIN, message->data, message->size);
}

static Exchange converse(int socket, const Buffer *request, Buffer *reply, bool (*cancelled)(void *), void *context) {
  Buffer hello = {0}, stream = {0};
  add_field(&hello, "type", "hello");
  add_field(&hello, "version", "1");
  add_frame(&stream, &hello);
  add_frame(&stream, request);
  bool sent = !stream.failed && transfer(socket, POLLOUT, stream.data, stream.size);
  free(hello.data);
  free(stream.data);
  if (!sent || !receive_frame(socket, reply)) return UNREACHABLE; /* the server's own hello */
  was_silent = false;
  for (struct pollfd watch = {socket, POLLIN, 0}; !watch.revents;) {
    poll(&watch, 1, cancelled ? POLL_MILLISECONDS : -1);
    if (cancelled && cancelled(context)) return CANCELLED; /* closing the socket stops the compile */
  }
  return receive_frame(socket, reply) ? ANSWERED : UNREACHABLE;
}

/* Whoever listens there is given our sources and chooses our code. Under fakeroot, `geteuid` would lie. */
static bool is_our_user(int socket) {
  struct ucred peer;
  socklen_t size = sizeof peer;
  return !getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) && peer.uid == (uid_t)syscall(SYS_geteuid);
}

/* The top quarter of the descriptors is left to the program. A thread waits for another's socket instead. */
static int open_socket(void) {
  struct rlimit limit;
  getrlimit(RLIMIT_NOFILE, &limit);
  pthread_mutex_lock(&connections_lock);
  int opened;
  while (true) {
    opened = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (!connections || (opened >= 0 && (rlim_t)opened < limit.rlim_cur / 4 * 3)) break;
    if (opened >= 0) close(opened);
    pthread_cond_wait(&connection_closed, &connections_lock);
  }
  connections++;
  pthread_mutex_unlock(&connections_lock);
  return opened;
}

static void close_socket(int opened) {
  pthread_mutex_lock(&connections_lock);
  if (opened >= 0) {
    shutdown(opened, SHUT_RDWR); /* a forked child may hold a copy */
    close(opened);
  }
  connections--;
  pthread_cond_signal(&connection_closed);
  pthread_mutex_unlock(&connections_lock);
}

void reset_connections_after_fork(void) {
  connections = 0;
  connections_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
  connection_closed = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
}

static bool connect_to(int socket, const char *path) {
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  strncpy(address.sun_path, path, sizeof address.sun_path - 1);
  for (int64_t deadline = new_deadline(); connect(socket, (struct sockaddr *)&address, sizeof address);)
    if (!should_retry(-1, 0, deadline)) return false; /* its queue is full, which `poll` cannot watch */
  return is_our_user(socket);
}

Exchange exchange(const char *path, const Buffer *request, Buffer *reply, bool (*cancelled)(void *), void *context) {
  int cancel_state;
  pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state); /* or a cancelled thread could keep the lock */
  int socket = open_socket();
  Exchange result = UNREACHABLE;
  if (socket >= 0 && connect_to(socket, path)) result = converse(socket, request, reply, cancelled, context);
  close_socket(socket);
  pthread_setcancelstate(cancel_state, NULL);
  return result;
}
