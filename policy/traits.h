// What is known of a prompt's positions when they are requested. The ReuseModel predicts from it.
#pragma once

#include <cstdint>

#include "kvtier/report.h"

namespace kvtier {

// The part that some positions play in the request that last included them.
enum class Role : uint8_t {
  kNew,         // No earlier request had them.
  kOwn,         // The conversation's earlier turns.
  kShared,      // A system prompt or document that other conversations use too.
  kLeftBehind,  // Their conversation has since gone on from an earlier point, as after an edit.
};

// How a request joins the prompts that came before it.
enum class Link : uint8_t {
  kNone,          // It shares nothing with them.
  kRepeat,        // It equals one of them.
  kPart,          // It is the beginning of one of them.
  kExtension,     // It adds to the end of one of them.
  kFork,          // It is the second to go on from some position.
  kCommonPrefix,  // It is the third or later to do so, and so starts a new conversation.
};

struct Traits {
  static constexpr unsigned kPackedBits = 39;
  static constexpr unsigned kMostTurns = 63;

  // Two bands for each doubling, from 1 for one token up to 31.
  static uint8_t BandOf(uint64_t count);

  // Leaves out `space`. Any number unpacks to traits that are within their ranges.
  uint64_t Packed() const;
  static Traits Unpacked(uint64_t packed, uint8_t space);

  bool operator==(const Traits&) const = default;

  Role role = Role::kNew;
  Link link = Link::kNone;
  uint8_t turn = 0;  // Earlier requests of the conversation, or for the shared positions.
  // The bands of the tokens that the request added and of all its tokens, in units of 16.
  uint8_t growth = 0;
  uint8_t length = 0;
  uint8_t answer = 0;  // The band of the tokens generated; zero until the worker reports them.
  // How long the conversation was idle before this turn, as one of ReuseModel's ages, and the
  // moving average of that in half ages. Both are zero for a first turn.
  uint8_t last_gap = 0;
  uint8_t usual_gap = 0;
  Hint hint = Hint::kNone;
  uint8_t space = 0;  // SpaceFacts::hash.
};

}  // namespace kvtier
