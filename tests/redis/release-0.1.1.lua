-- Runs one step for each key. ARGV[1] holds the steps, packed as wire.rs packs them, and the reply
-- is one packed record a step. Consecutive steps form a group that is charged all or nothing.
--
-- Every number is a whole number that a double holds exactly; times are Unix microseconds.
-- docs/redis-format.md describes the stored values, which later releases must go on reading.

-- A call with no steps only loads the script.
if ARGV[1] == '' then return '' end

local TAKE, CONDITION, PEEK, CHARGE, REFUND, UNDO, RESET = 0, 1, 2, 3, 4, 5, 6
local BUCKET, FIXED, SLIDING, CONCURRENT, LOG = 0, 1, 2, 3, 4
local STEP, RECORD, VALUE = '<BBBBBdddddddd', '<ddddddd', '<ddd'
local REFUSED, TOO_LATE, FOREIGN = -1, -2, -3
local EXACT = 2 ^ 52
-- Use saturates here, so that sums stay exact.
local MOST = 2 ^ 51
-- Added to a bucket's stored carry when that is less than a microsecond earns. It is above any period.
local REMAINDER = 2 ^ 51

local call, pcall, pack, unpack = redis.call, redis.pcall, struct.pack, struct.unpack
local floor, min, max = math.floor, math.min, math.max

-- The quotient and remainder of a * b / c, also where the product is too long for a double.
local function muldiv(a, b, c)
  local product = a * b
  if product < EXACT then
    local rest = product % c
    return (product - rest) / c, rest
  end
  local quotient, rest, whole, part = 0, 0, floor(b / c), b % c
  while a > 0 do
    local bit = a % 2
    quotient, rest = quotient + bit * whole, rest + bit * part
    if rest >= c then quotient, rest = quotient + 1, rest - c end
    a, whole, part = (a - bit) / 2, whole * 2, part * 2
    if part >= c then whole, part = whole + 1, part - c end
  end
  return quotient, rest
end

-- When a window begins. A period of 0 stands for calendar months, numbered from January 1970.
local function window_start(number, period)
  if period > 0 then return number * period end
  local years, month = floor(number / 12), number % 12
  local days = 365 * years + floor((367 * month + 5) / 12)
  -- That counts February as 30 days. From March on, this year's leap day is behind.
  local year = 1969 + years
  if month >= 2 then days, year = days - 2, year + 1 end
  return (days + floor(year / 4) - floor(year / 100) + floor(year / 400) - 477) * 86400000000
end

-- The number of the window that holds `time`.
local function window(time, period)
  if period > 0 then return floor(time / period) end
  -- Each month begins within five days of where months of mean length would put it.
  local nearest = floor(time / 2629746000000 + 0.5)
  return time < window_start(nearest, 0) and nearest - 1 or nearest
end

-- Moves a state from the time `from` on to the time `to`.
local function advance(kind, count, period, used, carry, from, to)
  if kind == BUCKET then
    local earned, rest = muldiv(to - from, count, period)
    carry = (carry < period and carry or 0) + rest
    if carry >= period then earned, carry = earned + 1, carry - period end
    if earned >= used then return 0, 0 end
    return used - earned, carry
  end
  local windows = window(to, period) - window(from, period)
  if kind == FIXED then
    -- The carry is an overdraft, of which each later window clears one count.
    carry = min(carry, max(used - count, 0))
    if windows == 0 then return used, carry end
    used = max(carry - (windows - 1) * count, 0)
    return used, max(used - count, 0)
  end
  if windows == 0 then return used, carry end
  return 0, windows == 1 and used or 0
end

-- The time from `time` until a state holds nothing. For a log, `carry` is its newest entry's time.
local function lifetime(kind, count, period, time, used, carry)
  if count == 0 then count = 1 end
  if kind == BUCKET then return (used * period - carry) / count end
  if kind == LOG then return carry + period - time end
  local later = kind == FIXED and math.ceil(carry / count) or min(used, 1)
  return window_start(window(time, period) + later + 1, period) - time
end

-- An expiry as Redis wants it. Lua's own conversion keeps only 14 digits.
local function millis(micros)
  local rounded = floor(micros / 1000) + 2
  if rounded < 2 ^ 31 then return string.format('%d', rounded) end
  return string.format('%.0f', min(rounded, EXACT))
end

-- Writes a state. For a log it is a new entry, and `expired` old ones go.
local function save(key, kind, adjustable, count, period, time, used, carry, slack, expired)
  if kind == LOG then
    -- The push comes first: only a script's first write is refused when memory is full.
    call('RPUSH', key, pack(VALUE, time, used, carry))
    if expired > 0 then call('LTRIM', key, string.format('%d', expired), '-1') end
    return call('PEXPIRE', key, millis(period + slack))
  end
  local life = lifetime(kind, count, period, time, used, carry)
  if kind == BUCKET and adjustable then
    -- Such a bucket keeps the time that it owes: it is full again at `time` + `used` / `carry`.
    local owed, rest = muldiv(used - 1, period, count)
    rest = rest + period - carry
    life = min(owed + floor(rest / count), MOST / 4)
    time, used, carry = time + life, rest % count, count
  elseif kind == BUCKET and count > 0 then
    -- The carry counts in this period's units, which a server with another limit would misread. So
    -- the state is stored as it was when the last whole token was earned.
    local rest = carry % count
    time, carry = max(time - (carry - rest) / count, 0), rest > 0 and rest + REMAINDER or 0
  end
  call('SET', key, pack(VALUE, time, used, carry), 'PX', millis(life + slack))
end

-- The units in use and the carry of an adjustable bucket that is full at `full` + `part` / `whole`.
local function owed_as_units(count, period, now, full, part, whole)
  if whole ~= count and part > 0 then full, part = full + 1, 0 end
  if full < now then return 0, 0 end
  local units, rest = muldiv(full - now, count, period)
  rest = rest + part
  units, rest = min(units + floor(rest / period), MOST), rest % period
  if rest == 0 then return units, 0 end
  return units + 1, period - rest
end

-- The first log entry, from index `low` on, that was made after `after` and with which the units
-- since the running total `base` reach `units`. It gallops, as the answer is usually at the front.
local function search(key, low, after, base, units)
  local stride, high, found = 1, nil, nil
  while low ~= high do
    local index = high and floor((low + high) / 2) or low + stride - 1
    local entry, reached = call('LINDEX', key, string.format('%d', index)), true
    if entry then
      local time, _, total = unpack(VALUE, entry)
      reached = time > after and (total - base) % EXACT >= units
    end
    if reached then high, found = index, entry else low, stride = index + 1, stride * 2 end
  end
  return low, unpack(VALUE, found)
end

-- Removes `units` from the newest log entries that were made from `earliest` to `latest`.
local function unlog(key, units, earliest, latest, period, slack, now)
  local kept, removed = {}, 0
  while removed < units do
    local entry = call('RPOP', key)
    if not entry then break end
    local time, size, total = unpack(VALUE, entry)
    local cut = earliest <= time and time <= latest and min(size, units - removed) or 0
    if cut < size then kept[#kept + 1] = { time, size - cut, total, removed } end
    if time < earliest then break end
    removed = removed + cut
  end
  for i = #kept, 1, -1 do
    local entry = kept[i]
    call('RPUSH', key, pack(VALUE, entry[1], entry[2], (entry[3] - removed + entry[4]) % EXACT))
  end
  local newest = call('LINDEX', key, '-1')
  if newest then
    call('PEXPIRE', key, millis(max(unpack(VALUE, newest) + period - now, 0) + slack))
  end
end

local clock = call('TIME')
local redis_now = clock[1] * 1000000 + clock[2]
local steps, position = ARGV[1], 1
-- `writes` holds a group's charges until its last step shows whether all of them fit.
local records, writes, refused = {}, {}, false

for i, key in ipairs(KEYS) do
  local op, kind, adjustable, flag, last, now, count, period, capacity, cost, x, y, z
  op, kind, adjustable, flag, last, now, count, period, capacity, cost, x, y, z, position =
    unpack(STEP, steps, position)
  adjustable = adjustable == 1

  -- Keys outlive a manual clock's standstill by an hour.
  local slack = 0
  if now < 0 then now = redis_now else slack = 3600000000 end

  -- 1. Read the state, as of now.
  local granted, time, used, carry, newest, frees = 0, now, 0, 0, 0, 0
  local stored
  if op == RESET then
    call('DEL', key)
  elseif kind == LOG then
    stored = pcall('LINDEX', key, '-1')
  elseif count == 0 and adjustable and kind == BUCKET then
    -- Units take no time at a rate of zero, so what the key owes under other limits is left alone.
    if op == CHARGE then cost = 0 end
  else
    stored = pcall('GET', key)
  end

  if stored then
    local from = -1
    if type(stored) == 'string' then
      if #stored == 24 then from, used, carry = unpack(VALUE, stored) end
    elseif not stored.err:find('WRONGTYPE', 1, true) then
      -- Any other error, such as a missing permission, says nothing about the key.
      return stored
    end
    if not (from >= 0 and from < 2 * EXACT and used >= 0 and used < EXACT and carry >= 0 and carry < EXACT) then
      granted = FOREIGN
    elseif kind == BUCKET and adjustable then
      used, carry = owed_as_units(count, period, now, from, used, carry)
    else
      if from > time then time = from end
      if kind == LOG then
        newest = from
      else
        if kind == BUCKET and carry >= REMAINDER then carry = carry - REMAINDER < count and carry - REMAINDER or 0 end
        used, carry = advance(kind, count, period, used, carry, from, time)
      end
    end
  end

  if granted == FOREIGN then
    -- Left as it is.
  elseif op <= CHARGE then
    -- 2. Decide a cost, and charge it.
    local taken, total, expired = 0, 0, 0
    if stored and kind == LOG then
      total = carry
      if newest + period <= time then
        used, expired = 0, call('LLEN', key)
      else
        local size, through
        expired, carry, size, through = search(key, 0, time - period, 0, 0)
        used = (total - through + size) % EXACT
        local lacking = used + cost - capacity
        if lacking > size and lacking <= used then
          size, frees = search(key, expired + 1, -1, through - size, lacking)
        else
          frees = carry
        end
      end
    elseif kind == SLIDING then
      local whole, rest = muldiv(carry, period - time % period, period)
      taken = rest > 0 and whole + 1 or whole
    elseif kind == CONCURRENT then
      taken = carry
    end

    local spare = capacity - used - taken - cost
    if op == CHARGE then
      granted = max(min(cost, MOST - used), 0)
    elseif cost == 0 then
      -- It only asks where the key stands.
    elseif spare < 0 then
      granted = REFUSED
      -- The expiry may be that of a looser limit, which would hand the key a full bucket too early.
      if op ~= PEEK and used + taken > 0 then
        local life = time - now + lifetime(kind, count, period, time, used, kind == LOG and newest or carry)
        if call('PTTL', key) < min(floor(life / 1000), EXACT / 2) then call('PEXPIRE', key, millis(life + slack)) end
      end
    elseif y > 0 and used > 0 and used * period - carry > (y - 1 - time + now) * count then
      -- `y` is one more than the longest that the caller can wait in a queue.
      granted = TOO_LATE
    elseif op == TAKE then
      -- `x` is how many tokens a lease would like on top. It gets at most a tenth of what is left.
      granted = x > 0 and cost + min(x, floor(spare / 10)) or cost
    end

    if granted > 0 then
      local units, rest, ahead = used + granted, carry, time - now + slack
      if kind == LOG then
        units, rest = granted, (total + granted) % EXACT
      elseif kind == FIXED and spare < 0 and not adjustable then
        rest = min(carry + granted, units - count)
      end
      if last == 0 then
        writes[#writes + 1] = { key, kind, adjustable, count, period, time, units, rest, ahead, expired }
      elseif not refused then
        save(key, kind, adjustable, count, period, time, units, rest, ahead, expired)
      end
    elseif granted < 0 and flag == 0 then
      -- The flag marks a shadow rule, whose refusal spares its group.
      refused = true
    end

    -- 3. Or give units back. An undo names the state `y`, `z` that its charge left at the time `x`.
  elseif stored and kind == LOG then
    if op == REFUND then
      unlog(key, cost, 0, EXACT, period, slack, now)
    elseif x + period > time then
      unlog(key, cost, x, x, period, slack, now)
    end
  elseif stored then
    if kind == BUCKET and op == UNDO then
      -- What has refilled since the charge stays refilled.
      local owed, earned = advance(kind, count, period, y, z, min(x, time), time)
      -- The flag marks a queue. Those behind in it were told their times, so only the last can leave.
      local stays = flag == 1 and (owed ~= used or earned ~= carry)
      if owed > cost and not stays then
        used = used - cost
      elseif not stays then
        used, carry = used - owed, carry - earned
        if carry < 0 then used, carry = used + 1, carry + period end
      end
    else
      local windows = op == UNDO and window(time, period) - window(x, period) or 0
      local here = windows == 0 and min(cost, used) or 0
      used = used - here
      if kind == FIXED then
        carry = max(carry - here, 0)
      elseif kind ~= BUCKET and (op == REFUND or windows == 1) then
        carry = max(carry - (cost - here), 0)
      end
    end
    if used > 0 or (kind >= SLIDING and carry > 0) then
      save(key, kind, adjustable, count, period, time, used, carry, time - now + slack)
    else
      call('DEL', key)
    end
  end
  records[i] = pack(RECORD, granted, time - now, time, used, carry, newest, frees)

  if last == 1 then
    for index = #writes, 1, -1 do
      local w = writes[index]
      if not refused then save(w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8], w[9], w[10]) end
      writes[index] = nil
    end
    refused = false
  end
end

return records[2] and table.concat(records) or records[1]
