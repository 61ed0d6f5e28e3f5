// The C interface that gloo.rs calls. Index 0 is the connection from the previous rank, and 1 that to the next.
// A function that can fail returns null, or the cause, which is valid until the thread's next call.

#include <gloo/transport/context.h>
#include <gloo/transport/tcp/device.h>

#include <algorithm>
#include <deque>
#include <stdexcept>
#include <utility>

namespace transport = gloo::transport;

struct Pairs {
  std::shared_ptr<transport::Context> context;
  std::mutex mutex;
  bool is_interrupted = false;
  std::deque<std::unique_ptr<transport::UnboundBuffer>> pending[2];
};

namespace {

// The caller times the waits itself, and interrupts them.
constexpr std::chrono::hours kForever{24 * 365};

template <typename Work>
const char* attempt(Work work) noexcept {
  thread_local std::string cause;
  try {
    work();
    return nullptr;
  } catch (const std::exception& error) {
    cause = error.what();
    return cause.c_str();
  }
}

void require(bool is_running) {
  if (!is_running) throw std::runtime_error("nothing arrived in time");
}

}  // namespace

extern "C" {

const char* fulmen_gloo_open(const char* address, const char* interface, Pairs** opened) {
  return attempt([&] {
    transport::tcp::attr attr;
    attr.hostname = address;
    attr.iface = interface;
    auto pairs = std::make_unique<Pairs>();
    pairs->context = transport::tcp::CreateDevice(attr)->createContext(2, 3);
    pairs->context->setTimeout(kForever);
    pairs->context->createPair(0);
    pairs->context->createPair(1);
    *opened = pairs.release();
  });
}

size_t fulmen_gloo_address(Pairs* pairs, int index, char* out, size_t capacity) {
  const auto bytes = pairs->context->getPair(index)->address().bytes();
  return std::copy_n(bytes.begin(), std::min(bytes.size(), capacity), out) - out;
}

const char* fulmen_gloo_connect(Pairs* pairs, int index, const char* address, size_t size) {
  return attempt([&] { pairs->context->getPair(index)->connect({address, address + size}); });
}

const char* fulmen_gloo_post(Pairs* pairs, int index, void* data, size_t size) {
  return attempt([&] {
    std::unique_lock lock(pairs->mutex);
    auto& buffer = *pairs->pending[index].emplace_back(pairs->context->createUnboundBuffer(data, size));
    lock.unlock();
    index == 0 ? buffer.recv(index, 0) : buffer.send(index, 0);
  });
}

const char* fulmen_gloo_wait(Pairs* pairs, int index) {
  return attempt([&] {
    std::unique_lock lock(pairs->mutex);
    require(!pairs->is_interrupted);
    auto& buffer = *pairs->pending[index].front();
    lock.unlock();
    require(index == 0 ? buffer.waitRecv(nullptr, kForever) : buffer.waitSend(nullptr, kForever));
    lock.lock();
    pairs->pending[index].pop_front();
  });
}

void fulmen_gloo_interrupt(Pairs* pairs) {
  std::lock_guard lock(pairs->mutex);
  if (std::exchange(pairs->is_interrupted, true)) return;
  // A wait that times out closes all of its context's pairs. Pair::close would reset the connections, which aborts
  // a peer that has yet to accept one.
  attempt([&] { pairs->context->createUnboundBuffer(nullptr, 0)->waitRecv(std::chrono::milliseconds(1)); });
  // Closing does not wake the wait for a message that is partly across.
  for (auto& buffer : pairs->pending[0]) buffer->abortWaitRecv();
  for (auto& buffer : pairs->pending[1]) buffer->abortWaitSend();
}

void fulmen_gloo_release_buffers(Pairs* pairs) {
  fulmen_gloo_interrupt(pairs);
  std::lock_guard lock(pairs->mutex);
  pairs->pending[0].clear();
  pairs->pending[1].clear();
}

void fulmen_gloo_free(Pairs* pairs) { delete pairs; }
}
