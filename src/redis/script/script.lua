-- Runs one step for each key. ARGV[1] holds the steps, packed as wire.rs packs them, and the reply
-- is one packed finding a step. Consecutive steps form a group that is charged all or nothing.
--
-- Every number is a whole number that a double holds exactly; times are Unix microseconds.
-- docs/redis-format.md describes the stored values, which later releases must go on reading.
--
-- A *state* is `time, used, carry`, as state.rs describes them. A *kind* of state is a table of:
--
--   read()                                 the key's state now, and the units that `carry` holds back
--   lifetime(time, used, carry)            how long after `time` the state holds nothing
--   write(time, used, carry, units)        the value to store once `units` are added, and its lifetime
--   give_back(time, used, carry, charge)   `used` and `carry` without `cost`; a refund has no `charge`
--
-- Redis makes every function, and every variable that one shares, anew on each run. So a kind is
-- made only when a step needs it, and what only one kind uses is declared inside it.

-- A call with no steps only loads the script.
if ARGV[1] == '' then return '' end

local clock = redis.call('TIME')
local redis_now = clock[1] * 1000000 + clock[2]
local keys, steps = KEYS, ARGV[1]
-- The next step's number and its place in `steps`, and the findings of those before it.
local next_step, position, findings = 1, 1, keys[2] and {}

-- The short path, for a check of a plain bucket that is a group by itself. It does what `bucket` does,
-- before any function is made. It stops at a step that is refused, or whose numbers would need `muldiv`.
while true do
  -- Only such a check begins with its length.
  local length, now, count, period, capacity, cost = struct.unpack('<Bddddd', steps, position)
  if length == 0 then break end
  local key, slack = keys[next_step], 3600000000
  if now < 0 then now, slack = redis_now, 0 end

  -- The debt counts in tokens times the period.
  local value, debt = redis.pcall('GET', key), 0
  if value then
    if #value ~= 24 then break end
    local time, used, rest = struct.unpack('<ddd', value)
    if rest ~= 0 then rest = rest - 2 ^ 51 end
    if not (time >= 0 and time <= now and used >= 0 and used * period < 2 ^ 52 and rest >= 0) then break end
    if rest >= count or rest >= period then break end
    debt = used * period - rest - (now - time) * count
    if debt < 0 then debt = 0 end
  end
  local carry = -debt % period
  local used, rest = (debt + carry) / period, carry % count
  local time, life = now - (carry - rest) / count, (debt + cost * period) / count + slack
  if used + cost > capacity or time < 0 or life > 2e12 then break end
  value = struct.pack('<ddd', time, used + cost, rest > 0 and rest + 2 ^ 51 or 0)
  redis.call('SET', key, value, 'PX', string.format('%d', life / 1000 + 2))

  local finding = struct.pack('<ddddddd', cost, 0, now, used, carry, 0, 0)
  if not findings then return finding end
  findings[next_step], next_step, position = finding, next_step + 1, position + length
  if not keys[next_step] then return table.concat(findings) end
end

-- The step in hand. Its keys live `slack` longer than their states.
local key, now, slack, count, period, capacity, cost
-- Whether its key holds something that this script did not write.
local foreign

-- The quotient and remainder of a * b / c, also where the product is too long for a double.
local function muldiv(a, b, c)
  local product = a * b
  if product < 2 ^ 52 then
    local rest = product % c
    return (product - rest) / c, rest
  end
  local quotient, rest, whole, part = 0, 0, math.floor(b / c), b % c
  while a > 0 do
    local bit = a % 2
    quotient, rest = quotient + bit * whole, rest + bit * part
    if rest >= c then quotient, rest = quotient + 1, rest - c end
    a, whole, part = (a - bit) / 2, whole * 2, part * 2
    if part >= c then whole, part = whole + 1, part - c end
  end
  return quotient, rest
end

-- The expiry of a state that holds nothing at the time `ends`, as Redis wants it. Lua's own
-- conversion keeps only 14 digits.
local function expiry(ends)
  local micros = ends - now + slack
  local millis = (micros - micros % 1000) / 1000 + 2
  if millis < 2 ^ 31 then return string.format('%d', millis) end
  return string.format('%.0f', math.min(millis, 2 ^ 52))
end

-- The three numbers of the value that a command reads, or nothing.
local function fetch(...)
  local value = redis.pcall(...)
  if not value then return end
  if #value == 24 then
    local time, second, third = struct.unpack('<ddd', value)
    if time >= 0 and time < 2 ^ 53 and second >= 0 and second < 2 ^ 52 and third >= 0 and third < 2 ^ 52 then
      return time, second, third
    end
  elseif value.err and not value.err:find('WRONGTYPE', 1, true) then
    -- Any other error, such as a missing permission, says nothing about the key. This raises it.
    redis.call(...)
  end
  foreign = true
end

-- A token bucket, a leaky bucket or a lockout. `carry` / `period` of the next token is earned.
local function bucket(adjustable)
  local function refill(used, carry, elapsed)
    local earned, rest = muldiv(elapsed, count, period)
    if carry < period then rest = rest + carry end
    if rest >= period then earned, rest = earned + 1, rest - period end
    if earned >= used then return 0, 0 end
    return used - earned, rest
  end

  local function lifetime(_, used, carry)
    return (used * period - carry) / (count > 0 and count or 1)
  end

  local function give_back(time, used, carry, charge)
    if not charge then return math.max(used - cost, 0), carry end
    -- What has refilled since the charge stays refilled.
    local owed, earned = refill(charge.used, charge.carry, math.max(time - charge.time, 0))
    -- Those behind in a queue were told their times, so only the last can leave.
    if charge.queued and (owed ~= used or earned ~= carry) then return used, carry end
    if owed > cost then return used - cost, carry end
    if earned > carry then return used - owed + 1, carry - earned + period end
    return used - owed, carry - earned
  end

  local read, write
  if adjustable then
    -- It is stored as the time that it owes: it is full again at `full` + `part` / `whole`.
    function read()
      -- Units take no time at a rate of zero, so what the key owes under other limits is left alone.
      if count == 0 then return now, 0, 0 end
      local full, part, whole = fetch('GET', key)
      if full and whole ~= count and part > 0 then full, part = full + 1, 0 end
      if not full or full < now then return now, 0, 0 end
      local used, rest = muldiv(full - now, count, period)
      used, rest = math.min(used + math.floor((rest + part) / period), 2 ^ 51), (rest + part) % period
      if rest == 0 then return now, used, 0 end
      return now, used + 1, period - rest
    end

    function write(time, used, carry, units)
      local owed, rest = muldiv(used + units - 1, period, count)
      rest = rest + period - carry
      local life = math.min(owed + math.floor(rest / count), 2 ^ 49)
      return struct.pack('<ddd', time + life, rest % count, count), life
    end
  else
    -- The carry counts in this period's units, which a server with another limit would misread. So
    -- it is stored as it was when the last whole token was earned. What is left of the carry, less
    -- than a microsecond earns, is marked by a number that is above any period.
    local REMAINDER = 2 ^ 51

    function read()
      local time, used, carry = fetch('GET', key)
      if not time then return now, 0, 0 end
      if carry >= REMAINDER then carry = carry - REMAINDER < count and carry - REMAINDER or 0 end
      if time > now then return time, refill(used, carry, 0) end
      return now, refill(used, carry, now - time)
    end

    function write(time, used, carry, units)
      local life = lifetime(time, used + units, carry)
      if count > 0 then
        local rest = carry % count
        time, carry = time - (carry - rest) / count, rest > 0 and rest + REMAINDER or 0
      end
      return struct.pack('<ddd', time > 0 and time or 0, used + units, carry), life
    end
  end
  return { read = read, lifetime = lifetime, write = write, give_back = give_back }
end

-- The kinds that count in windows of Unix time. A period of 0 stands for calendar months.
local function windowed(name, adjustable)
  -- When a window begins. Months are numbered from January 1970.
  local function start(number)
    if period > 0 then return number * period end
    local floor = math.floor
    local years, month = floor(number / 12), number % 12
    local days = 365 * years + floor((367 * month + 5) / 12)
    -- That counts February as 30 days. From March on, this year's leap day is behind.
    local year = 1969 + years
    if month >= 2 then days, year = days - 2, year + 1 end
    return (days + floor(year / 4) - floor(year / 100) + floor(year / 400) - 477) * 86400000000
  end

  -- The number of the window that holds `time`.
  local function window(time)
    if period > 0 then return (time - time % period) / period end
    -- Each month begins within five days of where months of mean length would put it.
    local nearest = math.floor(time / 2629746000000 + 0.5)
    return time < start(nearest) and nearest - 1 or nearest
  end

  -- The stored state, and how many windows have ended since.
  local function stored()
    local time, used, carry = fetch('GET', key)
    if not time then return now, 0, 0, 0 end
    if time > now then return time, used, carry, 0 end
    return now, used, carry, window(now) - window(time)
  end

  local read, lifetime, write, give_back
  if name == 'fixed' then
    -- The carry is an overdraft, of which each later window clears one count.
    function read()
      local time, used, carry, ended = stored()
      if carry > 0 then carry = math.min(carry, math.max(used - count, 0)) end
      if ended == 0 then return time, used, carry end
      used = math.max(carry - (ended - 1) * count, 0)
      return time, used, math.max(used - count, 0)
    end

    function lifetime(time, _, carry)
      local later = carry > 0 and math.ceil(carry / math.max(count, 1)) or 0
      return start(window(time) + later + 1) - time
    end

    function write(time, used, carry, units)
      used = used + units
      -- Use that was within the limit of its time is no overdraft, even if the limit is now lower.
      if used > count and not adjustable then carry = math.min(carry + units, used - count) end
      return struct.pack('<ddd', time, used, carry), lifetime(time, used, carry)
    end

    function give_back(time, used, carry, charge)
      if charge and window(charge.time) ~= window(time) then return used, carry end
      return math.max(used - cost, 0), math.max(carry - cost, 0)
    end
  else
    -- The carry is the use of the window before. It fades in a sliding window, and counts whole
    -- under a limit on concurrency.
    function read()
      local time, used, carry, ended = stored()
      if ended > 0 then used, carry = 0, ended == 1 and used or 0 end
      if name == 'concurrent' or carry == 0 then return time, used, carry, carry end
      local whole, rest = muldiv(carry, period - time % period, period)
      return time, used, carry, rest > 0 and whole + 1 or whole
    end

    function lifetime(time, used)
      return (used > 0 and 2 * period or period) - time % period
    end

    function write(time, used, carry, units)
      return struct.pack('<ddd', time, used + units, carry), lifetime(time, used + units)
    end

    function give_back(time, used, carry, charge)
      local age = charge and window(time) - window(charge.time)
      local current = (not charge or age == 0) and math.min(cost, used) or 0
      local previous = (not charge or age == 1) and math.min(cost - current, carry) or 0
      return used - current, carry - previous
    end
  end
  return { read = read, lifetime = lifetime, write = write, give_back = give_back }
end

-- A count that fades, as fading.rs describes it. `used` is its debt in 2^-32 half-lives.
local function fading()
  local HALF_LIFE, FAINTEST = 2 ^ 32, 0.125

  local function plus(used, units)
    local total = math.max(2 ^ (used / HALF_LIFE) + units / FAINTEST, 1)
    return math.floor(math.min(math.log(total) / math.log(2), 64) * HALF_LIFE)
  end

  local function read()
    local time, used = fetch('GET', key)
    if not time then return now, 0, 0 end
    if time > now then return time, used, 0 end
    return now, math.max(used - math.floor((now - time) / period * HALF_LIFE), 0), 0
  end

  local function lifetime(_, used) return math.ceil(used / HALF_LIFE * period) end

  local function write(time, used, _, units)
    used = plus(used, units)
    return struct.pack('<ddd', time, used, 0), lifetime(time, used)
  end

  local function give_back(time, used, _, charge)
    return plus(used, -cost / 2 ^ (charge and math.max(time - charge.time, 0) / period or 0)), 0
  end

  -- What `cost` leaves of a limit of `bits`, and how long the count takes to fade to that limit.
  local function spare(used, bits)
    local left = (1 + bits) * HALF_LIFE - used
    return left - math.min((plus(used, cost) - used) / 2, HALF_LIFE), lifetime(now, math.max(-left, 0))
  end

  return { read = read, lifetime = lifetime, write = write, give_back = give_back, spare = spare }
end

-- A sliding log: a list of entries `time, units, running total`. The carry is its oldest entry's time.
local function log()
  -- Running totals wrap here.
  local WRAP = 2 ^ 52
  -- What `read` found: the newest entry's time and total, and how many entries have expired.
  local newest, total, expired

  -- The first entry, from index `low` on, that was made after `after` and with which the units since
  -- the running total `base` reach `units`. It gallops, as the answer is usually at the front.
  local function search(low, after, base, units)
    local stride, high, found = 1, nil, nil
    while low ~= high do
      local index = high and math.floor((low + high) / 2) or low + stride - 1
      local entry, reached = redis.call('LINDEX', key, index == 0 and '0' or string.format('%d', index)), true
      if entry then
        local time, _, through = struct.unpack('<ddd', entry)
        reached = time > after and (through - base) % WRAP >= units
      end
      if reached then high, found = index, entry else low, stride = index + 1, stride * 2 end
    end
    return low, struct.unpack('<ddd', found)
  end

  -- Also returns the times of the newest entry, and of the one whose end makes room for `cost`.
  local function read()
    local _
    newest, _, total = fetch('LINDEX', key, '-1')
    if not newest then
      newest, total, expired = 0, 0, 0
      return now, 0, 0
    end
    local time = newest > now and newest or now
    if newest + period <= time then
      expired = redis.call('LLEN', key)
      return time, 0, 0
    end
    local first, oldest, size, through = search(0, time - period, 0, 0)
    local used, frees = (total - through + size) % WRAP, oldest
    local lacking = used + cost - capacity
    if lacking > size and lacking <= used then _, frees = search(first + 1, -1, through - size, lacking) end
    expired = first
    return time, used, oldest, 0, newest, frees
  end

  local function lifetime(time)
    return newest + period - time
  end

  -- The value is a further entry. Also returns how many old ones go.
  local function write(time, _, _, units)
    return struct.pack('<ddd', time, units, (total + units) % WRAP), period, expired
  end

  -- Takes from the charge's own entries, or else from the newest. It edits the list, and returns nothing.
  local function give_back(time, _, _, charge)
    local earliest, latest = charge and charge.time or 0, charge and charge.time or time
    if latest + period <= time then return end
    local kept, removed = {}, 0
    while removed < cost do
      local entry = redis.call('RPOP', key)
      if not entry then break end
      local made, size, through = struct.unpack('<ddd', entry)
      local cut = earliest <= made and made <= latest and math.min(size, cost - removed) or 0
      if cut < size then kept[#kept + 1] = { time = made, units = size - cut, total = through + removed } end
      if made < earliest then break end
      removed = removed + cut
    end
    for i = #kept, 1, -1 do
      local entry = kept[i]
      redis.call('RPUSH', key, struct.pack('<ddd', entry.time, entry.units, (entry.total - removed) % WRAP))
    end
    local last = fetch('LINDEX', key, '-1')
    if last then redis.call('PEXPIRE', key, expiry(math.max(last + period, now))) end
  end

  return { read = read, lifetime = lifetime, write = write, give_back = give_back }
end

-- The record of one bucket's permits, as record.rs describes it: a sorted set, scored by when each
-- member expires. `used` is the number of members, and `carry` the mark of the last reset.
local function permits()
  local function whole(number) return string.format('%.0f', number) end

  local function read()
    local mark, members = redis.pcall('ZSCORE', key, 'reset'), redis.pcall('ZCOUNT', key, whole(now), '+inf')
    foreign = type(mark) == 'table' or type(members) == 'table'
    if foreign then return now, 0, 0 end
    return now, members, mark and mark + 0 > now and mark + 0 or 0
  end

  local function adding(member, ends)
    local expired = '(' .. whole(now)
    return function(key, millis)
      redis.call('ZADD', key, whole(ends), member)
      redis.call('ZREMRANGEBYSCORE', key, '-inf', expired)
      if redis.call('PTTL', key) < millis + 0 then redis.call('PEXPIRE', key, millis) end
    end
  end

  local function write(time, _, _, _, ticket)
    return adding(struct.pack('<d', ticket.id), time + period), period
  end

  -- Returns whether the step is a repeat, and whether its bucket has been reset since the check.
  local function apply(op, members, mark, ticket, always)
    if op == 'mark' then
      local ends = math.max(now + period, mark + 1)
      if always or members > 0 then adding('reset', ends)(key, expiry(ends)) end
      return false, false
    end
    local missing = ticket.guarded_until > 0 and redis.call('ZREM', key, struct.pack('<d', ticket.id)) == 0
    if op == 'withdraw' then return false, false end
    return missing and now < ticket.guarded_until, mark > 0 and mark ~= ticket.mark
  end

  return { read = read, lifetime = function() return 0 end, write = write, apply = apply }
end

-- Stores what a kind's `write` returned.
local function save(key, value, millis, expired)
  if type(value) == 'function' then return value(key, millis) end
  if not expired then return redis.call('SET', key, value, 'PX', millis) end
  -- The push comes first: only a script's first write is refused when memory is full.
  redis.call('RPUSH', key, value)
  if expired > 0 then redis.call('LTRIM', key, string.format('%d', expired), '-1') end
  redis.call('PEXPIRE', key, millis)
end

-- What a finding holds in place of the units that were granted.
local REFUSED, TOO_LATE, FOREIGN, REPEAT = -1, -2, -3, -4

local kinds = {}
-- A group's charges wait in `writes` until its last step shows whether all of them fit.
local writes, refused = nil, false
-- What the group's ticket has shown.
local is_repeat, was_reset = false, false
-- What a client's share needs of the bucket before it: its step, how full it is, whether the cost fits, and `writes`.
local shared_step, fullness, shared_fits, earlier_writes

for i = next_step, #keys do
  -- `extra` is what a lease would like on top of the cost, and `patience` the longest wait in a queue.
  local op, name, adjustable, shadow, last, is_share, extra, patience, charge, ticket
  now, count, period, capacity, cost, extra, patience, op, name, adjustable, shadow, last, is_share, position =
    struct.unpack('<xdddddddssBBBB', steps, position)
  if op == 'settle' or op == 'leave' or op == 'raise' then
    -- The state that the charge left, or that the key is raised to.
    charge = { queued = op == 'leave' }
    charge.time, charge.used, charge.carry, position = struct.unpack('<ddd', steps, position)
  elseif name == 'permits' then
    ticket = {}
    ticket.id, ticket.mark, ticket.guarded_until, position = struct.unpack('<ddd', steps, position)
  end
  if is_repeat or was_reset and is_share == 0 and (charge or op == 'refund') then op, cost = 'peek', 0 end
  -- Keys outlive a manual clock's standstill by an hour.
  if now < 0 then now, slack = redis_now, 0 else slack = 3600000000 end
  key, foreign = keys[i], false

  -- 1. Read the state.
  local id = adjustable == 1 and name .. '*' or name
  local kind = kinds[id]
    or name == 'bucket' and bucket(adjustable == 1)
    or name == 'log' and log()
    or ticket and permits()
    or name == 'fading' and fading()
    or windowed(name, adjustable == 1)
  if keys[i + 1] then kinds[id] = kind end
  if op == 'reset' then redis.call('DEL', key) end
  local time, used, carry, held, newest, frees = kind.read()
  local spare, granted = capacity - used - (held or 0) - cost, 0
  if is_share == 1 then
    -- Its limit is read off the curve that share.rs has drawn.
    local low, high, slope, handicap
    low, high, slope, handicap, position = struct.unpack('<dddd', steps, position)
    local bits = (fullness or 1) > high and 64 or math.max((fullness - low) * slope - handicap, 0)
    if kind.spare then
      spare, frees = kind.spare(used, bits)
    else
      spare = spare - capacity + math.max(math.floor(2 ^ bits), cost)
    end
    if op == 'take' and not shared_fits then op = 'condition' end
  elseif last == 0 and not ticket then
    fullness = (spare + cost + (name == 'bucket' and carry / period or 0)) / math.max(capacity, 1)
    shared_step, shared_fits, earlier_writes = i, spare >= 0 and not foreign, writes
  end

  -- 2. Apply the operation.
  if foreign then
    granted = FOREIGN
  elseif cost == 0 then
    -- It only asks where the key stands.
  elseif ticket and op ~= 'take' then
    is_repeat, was_reset = kind.apply(op, used, carry, ticket, extra > 0)
    if is_repeat then granted = REPEAT end
  elseif op == 'charge' then
    -- Use saturates, so that sums stay exact.
    granted = math.max(math.min(cost, 2 ^ 51 - used), 0)
  elseif op == 'prolong' then
    local pattern = key:match('^[^{]*'):gsub('%p', '\\%0') .. '*'
    local batch, kind = redis.pcall('SCAN', string.format('%.0f', extra), 'MATCH', pattern, 'COUNT', '250'), kind
    local function prolong()
      local time, used, carry, held = kind.read()
      local ends = time + kind.lifetime(time, used, carry)
      if used + (held or 0) > 0 and redis.call('PTTL', key) < expiry(ends) + 0 then redis.call('PEXPIRE', key, expiry(ends)) end
    end
    -- A key that is moving to another shard gives an error.
    for _, found in ipairs(batch[2] or {}) do key = found pcall(prolong) end
    if batch.err then granted = FOREIGN else frees = batch[1] + 0 end
  elseif op == 'raise' then
    local from, value, life, expired = charge.time > 0 and charge.time or time
    if name == 'bucket' then
      local ends = from + kind.lifetime(from, charge.used, charge.carry)
      if ends > time + kind.lifetime(time, used, carry) then value, life = kind.write(from, charge.used, charge.carry, 0) end
    elseif name == 'log' then
      from = math.max(from, newest or 0)
      if charge.used > used and from + period > time then value, life, expired = kind.write(from, 0, 0, charge.used - used) end
    elseif time < from + kind.lifetime(from, 0, 0) and (charge.used > used or charge.carry > carry) then
      from, value, life = time, kind.write(time, math.max(used, charge.used), math.max(carry, charge.carry), 0)
    end
    if value then save(key, value, expiry(from + life), expired) end
  elseif op == 'refund' or charge then
    local left, left_carry
    if used > 0 or carry > 0 then left, left_carry = kind.give_back(time, used, carry, charge) end
    -- Only the windows whose carry holds units back have anything left without `used`.
    if left and (left > 0 or held and left_carry > 0) then
      local value, life = kind.write(time, left, left_carry, 0)
      save(key, value, expiry(time + life))
    elseif left then
      redis.call('DEL', key)
    end
  elseif spare < 0 then
    granted = REFUSED
    -- The expiry may be that of a looser limit, which would hand the key a full bucket too early.
    if op ~= 'peek' and is_share == 0 and spare + cost < capacity then
      local ends = time + kind.lifetime(time, used, carry)
      local millis = math.min(math.floor((ends - now) / 1000), 2 ^ 51)
      if redis.call('PTTL', key) < millis then redis.call('PEXPIRE', key, expiry(ends)) end
    end
  elseif patience >= 0 and used > 0 and used * period - carry > (patience - time + now) * count then
    granted = TOO_LATE
  elseif op == 'take' then
    -- A lease gets at most a tenth of what is left.
    granted = extra > 0 and cost + math.min(extra, math.floor(spare / 10)) or cost
  end
  if (granted == REFUSED or granted == TOO_LATE) and shadow == 0 then refused = true end
  if granted == REFUSED and is_share == 1 and shadow == 1 and shared_fits then
    -- The group goes on without this rule's charges.
    writes = earlier_writes
    for step = shared_step, i - 1 do findings[step] = struct.pack('<d', 0) .. findings[step]:sub(9) end
  end

  -- 3. Charge what was granted, once the whole group is known to fit.
  if granted > 0 and not refused then
    local value, life, expired = kind.write(time, used, carry, granted, ticket)
    if last == 1 then
      save(key, value, expiry(time + life), expired)
    else
      writes = { key = key, value = value, millis = expiry(time + life), expired = expired, next = writes }
    end
  end
  if last == 1 then
    while writes and not refused do
      save(writes.key, writes.value, writes.millis, writes.expired)
      writes = writes.next
    end
    writes, refused, is_repeat, was_reset = nil, false, false, false
  end

  local finding = struct.pack('<ddddddd', granted, time - now, time, used, carry, newest or 0, frees or 0)
  if not findings then return finding end
  findings[i] = finding
end

return table.concat(findings)
