#include "bench/simulate/generators.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <random>

namespace kvtier::bench {
namespace {

using Ids = std::vector<uint64_t>;

constexpr double kSpan = 2 * 3600;

// Builds a trace out of order. Times are in seconds, and lengths in blocks.
class Traffic {
 public:
  explicit Traffic(uint64_t seed) : random_(seed) {}

  double Uniform() { return static_cast<double>((random_() >> 11) + 1) / (1ULL << 53); }
  double Exponential(double mean) { return -mean * std::log(Uniform()); }
  // Each doubling between the bounds is equally likely.
  double Spread(double least, double most) { return least * std::pow(most / least, Uniform()); }
  size_t Length(double least, double most) { return static_cast<size_t>(Spread(least, most + 1)); }

  Ids Extended(Ids ids, size_t blocks) {
    while (blocks-- > 0) ids.push_back(next_id_++);
    return ids;
  }

  void Send(double time, Ids ids, uint32_t model = 0) {
    const Tokens input = kTraceBlock * ids.size() + Tokens(random_() % kTraceBlock.count());
    if (time < kSpan) trace_.push_back({input, std::move(ids), FromSeconds(time), model});
  }

  // Calls `arrive` at random moments.
  void Arrivals(double per_second, const auto& arrive, double from = 0, double to = kSpan) {
    double time = from + Exponential(1 / per_second);
    while (time < to) {
      arrive(time);
      time += Exponential(1 / per_second);
    }
  }

  // Chats under one system prompt. One that has gone on for a while is likelier to go on.
  void Chats(double per_second, uint32_t model = 0, double longest_start = 24) {
    const Ids system = Extended({}, 2);
    Arrivals(per_second, [&](double time) {
      Ids chat = Extended(system, Length(1, longest_start));
      Send(time, chat, model);
      for (int turn = 1; Uniform() < std::min(0.35 + 0.15 * turn, 0.85); ++turn)
        Send(time += Spread(15, 600), chat = Extended(chat, Length(1, 4)), model);
    });
  }

  // Questions about documents, of which the one of rank r is chosen in proportion to 1 / r.
  void Documents(double per_second, size_t count, double from = 0, double to = kSpan) {
    std::vector<Ids> documents(count);
    for (Ids& document : documents) document = Extended({}, Length(4, 40));
    Arrivals(
        per_second,
        [&](double time) {
          const size_t rank = std::min(Length(1, static_cast<double>(count)), count);
          Send(time, Extended(documents[rank - 1], random_() % 2));
        },
        from, to);
  }

  Trace Finish() && {
    std::ranges::stable_sort(trace_, {}, &TraceRequest::time);
    return std::move(trace_);
  }

 private:
  std::mt19937_64 random_;
  uint64_t next_id_ = 0;
  Trace trace_;
};

void OneShot(Traffic& traffic, Workload& /*workload*/) {
  std::array<Ids, 8> templates;
  for (Ids& head : templates) head = traffic.Extended({}, traffic.Length(1, 8));
  traffic.Arrivals(0.7, [&](double time) {
    const Ids& head = templates[static_cast<size_t>(traffic.Uniform() * 8) % templates.size()];
    traffic.Send(time, traffic.Extended(head, traffic.Length(2, 60)));
  });
}

// About a 7B model with plain multi-head attention, a 70B one with grouped queries, and a large
// mixture of experts with latent attention.
void Mixed(Traffic& traffic, Workload& workload) {
  using std::chrono::microseconds;
  workload.models = {
      {KiB(512), microseconds(250)}, {KiB(320), microseconds(600)}, {KiB(70), microseconds(800)}};
  traffic.Chats(0.15, 0, 60);
  traffic.Chats(0.05, 1);
  traffic.Chats(0.1, 2);
}

// An agent hands one context to several helpers at once, and goes on when they are done.
void Concurrent(Traffic& traffic, Workload& /*workload*/) {
  traffic.Arrivals(0.03, [&](double time) {
    Ids context = traffic.Extended({}, traffic.Length(8, 60));
    do {
      for (size_t helpers = traffic.Length(2, 32); helpers > 0; --helpers)
        traffic.Send(time + traffic.Uniform(), traffic.Extended(context, traffic.Length(1, 4)));
      context = traffic.Extended(context, traffic.Length(1, 6));
      time += traffic.Spread(10, 400);
    } while (traffic.Uniform() < 0.7);
  });
}

void Shift(Traffic& traffic, Workload& /*workload*/) {
  for (int era = 0; era < 4; ++era)
    traffic.Documents(0.8, 600, era * kSpan / 4, (era + 1) * kSpan / 4);
}

// Chats, and every ten minutes a burst of long prompts that never return.
void Scans(Traffic& traffic, Workload& /*workload*/) {
  traffic.Chats(0.2);
  for (int burst = 0; burst < 12; ++burst) {
    const double start = 300 + 600.0 * burst;
    traffic.Arrivals(
        2, [&](double time) { traffic.Send(time, traffic.Extended({}, traffic.Length(8, 100))); },
        start, start + 60);
  }
}

// Chats, and prompts that are sent exactly twice, to fool whatever trusts a second hit.
void Twice(Traffic& traffic, Workload& /*workload*/) {
  traffic.Chats(0.15);
  traffic.Arrivals(0.25, [&](double time) {
    const Ids prompt = traffic.Extended({}, traffic.Length(4, 60));
    traffic.Send(time, prompt);
    traffic.Send(time + traffic.Spread(5, 60), prompt);
  });
}

struct Generator {
  std::string_view name;
  void (*fill)(Traffic& traffic, Workload& workload);
};

constexpr std::array kGenerators = {
    Generator{"turns", [](Traffic& traffic, Workload&) { traffic.Chats(0.3); }},
    Generator{"one-shot", OneShot},
    Generator{"zipf", [](Traffic& traffic, Workload&) { traffic.Documents(0.8, 3000); }},
    Generator{"mixed", Mixed},
    Generator{"concurrent", Concurrent},
    Generator{"shift", Shift},
    Generator{"scans", Scans},
    Generator{"twice", Twice}};

}  // namespace

std::vector<std::string> GeneratorNames() {
  std::vector<std::string> names;
  names.reserve(kGenerators.size());
  for (const Generator& generator : kGenerators) names.emplace_back(generator.name);
  return names;
}

Workload Generate(std::string_view name, uint64_t seed, ModelCosts usual) {
  Workload workload{.name = std::string(name), .models = {usual}};
  Traffic traffic(seed);
  std::ranges::find(kGenerators, name, &Generator::name)->fill(traffic, workload);
  workload.trace = std::move(traffic).Finish();
  return workload;
}

}  // namespace kvtier::bench
