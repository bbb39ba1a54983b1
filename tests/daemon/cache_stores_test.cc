// The core with several stores: where segments go, and what one store's trouble costs.
#include "tests/support/checks.h"
#include "tests/support/core_rig.h"

namespace kvtier::daemon {
namespace {

using namespace std::chrono_literals;

void Pass(CoreRig& rig, int seconds) {
  while (seconds-- > 0) {
    rig.Wait(1s);
    rig.Settle();
  }
}

absl::Status Flush(CoreRig& rig) {
  const TransferId flush = rig.StartFlush();
  rig.Settle();
  return rig.ResultOf<FlushFinished>(flush).value().status;
}

// Sixteen prompts of one to `length` segments after the `prefix`, which grow turn by turn.
std::vector<std::string> Converse(CoreRig& rig, const std::string& prefix, size_t length) {
  std::vector<std::string> prompts;
  for (char name = 'A'; name < 'A' + 16; ++name) prompts.push_back(prefix + name);
  for (size_t turn = 1; turn <= length; ++turn) {
    for (std::string& prompt : prompts) rig.Publish(turn == 1 ? prompt : prompt += 'x');
  }
  return prompts;
}

TEST_CASE("losing one of four stores leaves three quarters of the prompts whole") {
  const std::string prefix = GENERATE("", "sys");
  const StoreId lost = GENERATE(0, 1, 2, 3);
  CoreRig rig(CoreRig::Pages(8, 64, 4));
  const std::vector<std::string> prompts = Converse(rig, prefix, 5);
  // The store with the prefix gets that much less of the prompts.
  for (const StoreId store : {0, 1, 2, 3})
    CHECK(rig.Indexed(store).size() >= (prefix.empty() ? 20 : 13));
  rig.LoseStore(lost);
  if (!prefix.empty()) rig.Publish(prefix);  // The first request computes a lost prefix again.
  size_t whole = 0;
  for (const std::string& prompt : prompts) {
    const uint32_t length = rig.Restore(prompt).valid_length;
    CHECK((length == prompt.size() || length == prefix.size()));
    whole += length == prompt.size() ? 1 : 0;
  }
  CHECK(whole >= 11);
}

TEST_CASE("a full tier keeps its prompts on one store each and keeps the most recent") {
  CoreRig rig(CoreRig::Pages(8, 24, 3));
  std::vector<std::string> prompts;
  for (char name = '0'; name < '0' + 60; ++name) {
    rig.Publish(prompts.emplace_back(name + std::string("xx")).substr(0, 2));
    rig.Publish(prompts.back() += 'x');
  }
  CHECK(rig.Indexed().size() == 72);
  for (const std::string& prompt : std::span(prompts).last(15)) {
    size_t stores = 0;
    for (const StoreId store : {0, 1, 2})
      stores +=
          rig.Indexed(store).contains(prompt) && rig.Indexed(store).contains(prompt.substr(0, 1))
              ? 1
              : 0;
    CHECK(stores == 1);
  }
}

TEST_CASE("a prompt that is larger than one store goes on in the next") {
  CoreRig rig(CoreRig::Pages(4, 8, 3));
  const bool full = GENERATE(false, true);
  for (char name = 'A'; full && name < 'M'; ++name) rig.Publish(name + std::string("x"));
  const std::string prompt(22, 'a');
  rig.Publish(prompt);
  rig.Crash();
  CHECK(rig.Restore(prompt).valid_length == 22);

  // The store with the prompt's head can shrink only once the others have lost its tail.
  for (const StoreId store : {0, 1, 2}) {
    rig.StartResize(CoreRig::Pages(4, 2).stores[0], false, store);
    rig.Settle();
    CHECK(rig.Indexed(store).size() <= 2);
  }
  CHECK(rig.Restore(prompt).valid_length >= 2);
}

TEST_CASE("a head that no store can take does not keep its RAM for good") {
  CoreRig rig(CoreRig::Pages(4, 2, GENERATE(1, 2)));
  rig.pages_of = [](const std::string& key) { return key == "a" ? 3 : key == "z" ? 4 : 1; };
  rig.Publish("ab", {.from = 1});
  rig.Publish("ab");
  REQUIRE(rig.Indexed().contains("ab"));
  CHECK(rig.Publish("z").front() == Outcome::kStored);
}

TEST_CASE("while one store fails or hangs the others serve and take its writes") {
  CoreRig rig(CoreRig::Pages(16, 64, 2));
  rig.Publish("aaa");
  rig.Publish("bbb");
  REQUIRE(rig.Indexed(0).contains("aaa"));
  rig.Crash();
  (GENERATE(false, true) ? rig.hung_store : rig.failing_store) = 0;
  const TransferId stuck = Must(rig.StartLoad("aaa", rig.Acquire("aaa").lease, {}));
  CHECK(rig.Restore("bbb").valid_length == 3);
  for (int attempt = 0; attempt < 2 && rig.failing_store; ++attempt) rig.Restore("aaa");
  Pass(rig, 31);
  CHECK(rig.ResultOf<LoadFinished>(stuck).value().shortfall == Shortfall::kReadError);
  CHECK(rig.StatusOf(0).condition == SsdCondition::kOutOfService);
  CHECK(rig.StatusOf(1).condition == SsdCondition::kInService);
  CHECK(rig.Probe("aaa").length == 0);

  for (const char* prompt : {"ccc", "ddd", "eee"}) rig.Publish(prompt);
  if (rig.failing_store) rig.Publish("aaa");  // A hung read keeps its segment where it is.
  Must(Flush(rig));
  CHECK(rig.Indexed(1).size() == (rig.failing_store ? 15 : 12));

  rig.hung_store = rig.failing_store = std::nullopt;
  Pass(rig, 62);
  CHECK(rig.StatusOf(0).condition == SsdCondition::kInService);
  CHECK(rig.Restore("aaa").valid_length == 3);
}

TEST_CASE("a flush waits for writes that move to another store") {
  CoreRig rig(CoreRig::Pages(16, 64, 2));
  rig.stall_writes = true;
  rig.Publish("aaaaaa");
  const TransferId flush = rig.StartFlush();
  rig.writes_to_fail = 1;
  rig.stall_writes = false;
  while (!rig.IsFinished(flush)) REQUIRE(rig.Step());
  Must(rig.ResultOf<FlushFinished>(flush).value().status);
  CHECK(rig.Indexed().size() == 6);
  CHECK_FALSE(rig.Indexed(1).empty());
}

TEST_CASE("what RAM holds of a closed store goes to the others with its pin and is stored once") {
  CoreRig rig(CoreRig::Pages(16, 64, 2));
  rig.Publish("aaa");
  for (Sweep pin{Chore::kPin}; rig.cache().Continue(pin);) {
  }
  Must(Flush(rig));
  rig.CloseStore(0);
  Must(Flush(rig));
  CHECK(rig.Indexed(1).size() == 3);
  rig.OpenStore(0);
  CHECK(rig.Indexed(0).empty());
  rig.Crash();
  CHECK(rig.cache().Status().pinned == kPageSize * 3);
}

TEST_CASE("a flush that a hung store fails still makes the other stores' writes durable") {
  CoreRig rig(CoreRig::Pages(32, 64, 2));
  rig.hung_store = 0;
  rig.Publish("a");
  Pass(rig, 31);
  REQUIRE(rig.StatusOf(0).condition == SsdCondition::kOutOfService);
  rig.stall_writes = true;
  rig.Publish("bbb");
  const TransferId flush = rig.StartFlush();
  CHECK_FALSE(rig.ResultOf<FlushFinished>(flush));
  rig.stall_writes = false;
  while (!rig.ResultOf<FlushFinished>(flush)) REQUIRE(rig.Step());
  CHECK_FALSE(rig.ResultOf<FlushFinished>(flush)->status.ok());
  CHECK(rig.Indexed(1).size() == 3);
}

TEST_CASE("a pin on a store that was away passes to the copy that another store took meanwhile") {
  CoreRig rig(CoreRig::Pages(16, 64, 2));
  rig.Publish("aaa");
  for (Sweep pin{Chore::kPin}; rig.cache().Continue(pin);) {
  }
  Must(Flush(rig));
  rig.Crash();
  rig.CloseStore(0);
  rig.Publish("aaa");
  REQUIRE(rig.Indexed(1).size() == 3);
  rig.OpenStore(0);
  Must(Flush(rig));
  rig.Crash();
  CHECK(rig.cache().Status().pinned == kPageSize * 3);
}

TEST_CASE("evicting a store's first segment while the store is being opened loses no other") {
  CoreRig rig(CoreRig::Pages(16, 64));
  for (const char* prompt : {"a", "b", "c"}) rig.Publish(prompt);
  rig.Crash();
  rig.CloseStore(0);
  bool first = true;
  rig.OpenStore(0, [&] {
    for (Sweep evict{Chore::kEvictDown}; first && rig.cache().Continue(evict);) {
    }
    first = false;
  });
  Must(Flush(rig));
  rig.Crash();
  CHECK(rig.Indexed().size() == 2);
  CHECK(rig.Restore("c").valid_length == 1);
}

TEST_CASE("hits write nothing at once and still decide what is evicted after a crash") {
  CoreRig rig(CoreRig::Pages(4, 8, GENERATE(1, 2)));
  const size_t room = rig.cache().Status().capacity[Tier::kSsd] / kPageSize;
  for (size_t name = 0; name < room; ++name) {
    rig.Wait(10ms);
    rig.Publish(std::string(1, static_cast<char>('a' + name)));
  }
  rig.Wait(10ms);
  const Usage written = rig.RowOf("a").usage;
  REQUIRE(rig.Restore("a").valid_length == 1);
  CHECK(rig.RowOf("a").usage == written);
  Pass(rig, 30);
  CHECK(rig.RowOf("a").usage.last_use > written.last_use);
  rig.Crash();
  for (size_t name = 0; name < room / 2; ++name)
    rig.Publish(std::string(1, static_cast<char>('A' + name)));
  CHECK(rig.Indexed().contains("a"));
  CHECK_FALSE(rig.Indexed().contains("b"));
}

TEST_CASE("a namespace's row gains its tenant when a worker names it") {
  CoreRig rig(CoreRig::Pages(4, 8));
  rig.Publish("a");
  CHECK_FALSE(rig.IndexedTenant());
  rig.Attach(WorkerId{2}, "team");
  rig.Settle();
  rig.Crash();
  rig.Publish("b");
  CHECK(rig.IndexedTenant() == "team");
}

}  // namespace
}  // namespace kvtier::daemon
