// The order of work on streams. All work is done when its call returns, but a card would owe that
// only after a wait. So each use of memory is noted, and one that nothing orders after an earlier
// use on another stream raises.
#pragma once

#include <c10/core/Stream.h>
#include <c10/util/Exception.h>

#include <algorithm>
#include <chrono>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <utility>

namespace standin {

using c10::StreamId;

// For each stream, the number of a launch on it. Launches count through all streams.
using Launches = std::map<StreamId, std::int64_t>;

struct Uses {
  StreamId home = 0;  // on which torch's allocator would hand the memory out again
  Launches write, reads;
  std::set<StreamId> recorded;  // by record_stream
};

struct Event {
  Launches follows;
  double time = 0;
};

class Streams {
 public:
  static inline thread_local StreamId current = 0;

  void use(Uses& uses, StreamId stream, bool writes, const std::string& name) {
    const std::lock_guard lock(mutex_);
    TORCH_CHECK(!std::exchange(has_freed_early_, false), "A race between streams: before ", name,
                ", memory was freed that another stream may still use.");
    const bool is_ordered = follows(stream, uses.write) && (!writes || follows(stream, uses.reads));
    const std::int64_t launch = queues_[stream].follows[stream] = ++launches_;
    if (writes) {
      uses.write = {{stream, launch}};
      uses.reads.clear();
    } else {
      uses.reads[stream] = launch;
    }
    TORCH_CHECK(is_ordered, "A race between streams: ", name, " on stream ", stream,
                writes ? " writes" : " reads", " memory that another stream may still use.");
  }

  // A destructor cannot throw, so the next use does.
  void free(Uses& uses) {
    const std::lock_guard lock(mutex_);
    for (const StreamId stream : uses.recorded) {
      uses.write.erase(stream);
      uses.reads.erase(stream);
    }
    has_freed_early_ |= !follows(uses.home, uses.write) || !follows(uses.home, uses.reads);
  }

  // Work that the host has just done in `spent` seconds would keep the stream busy for `seconds`.
  void occupy(StreamId stream, double seconds, double spent) {
    const std::lock_guard lock(mutex_);
    double& idle = queues_[stream].time;
    idle = std::max(idle, now() - spent) + seconds;
  }

  // What happens once the stream has done all its work so far.
  Event end_of(StreamId stream) {
    const std::lock_guard lock(mutex_);
    return {queues_[stream].follows, std::max(queues_[stream].time, now())};
  }

  void make_wait(StreamId stream, const Event& event) {
    const std::lock_guard lock(mutex_);
    merge(queues_[stream].follows, event.follows);
  }

  void wait_for(const Event& event) {
    const std::lock_guard lock(mutex_);
    merge(done_, event.follows);
    skipped_ += std::max(0.0, event.time - now());
  }

  void wait_for_all() {
    const std::lock_guard lock(mutex_);
    all_done_ = launches_;
    for (const auto& [stream, queue] : queues_) skipped_ += std::max(0.0, queue.time - now());
    queues_.clear();
  }

 private:
  static void merge(Launches& to, const Launches& from) {
    for (const auto& [stream, launch] : from) to[stream] = std::max(to[stream], launch);
  }

  bool follows(StreamId stream, const Launches& earlier) {
    return std::ranges::all_of(earlier, [&](const auto& use) {
      const auto& [other, launch] = use;
      return launch <= std::max(all_done_, done_[other]) ||
             launch <= queues_[stream].follows[other];
    });
  }

  [[nodiscard]] double now() const {
    const auto time = std::chrono::steady_clock::now().time_since_epoch();
    return std::chrono::duration<double>(time).count() + skipped_;
  }

  std::mutex mutex_;
  std::map<StreamId, Event> queues_;
  Launches done_;  // as far as the host knows
  std::int64_t launches_ = 0, all_done_ = 0;
  double skipped_ = 0;  // the seconds that the host would have waited
  bool has_freed_early_ = false;
};
inline Streams* const streams = new Streams;  // tensors outlive static objects

}  // namespace standin
