// Cutting and joining vectors at the cost of their tails, since heads are long and tails are short.
#pragma once

#include <algorithm>

namespace hicache {

template <class Sequence>
void move_front(Sequence& from, Sequence& to, size_t count) {
  to.assign(from.begin() + count, from.end());
  to.swap(from);
  to.resize(count);
  if (to.capacity() > count + count / 4) to.shrink_to_fit();
}

template <class Sequence>
void prepend(Sequence& from, Sequence& to) {
  // Doubling would leave up to half of a long node unused.
  if (size_t size = from.size() + to.size(); size > from.capacity())
    from.reserve(std::max(size, from.size() * 9 / 8));
  from.insert(from.end(), to.begin(), to.end());
  to.swap(from);
  from.clear();
}

}  // namespace hicache
