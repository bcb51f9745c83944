-- Runs one step for each key. ARGV[1] holds the steps, packed as wire.rs packs them, and the reply
-- is one packed record a step. Consecutive steps form a group that is charged all or nothing.
--
-- Every number is a whole number that a double holds exactly; times are Unix microseconds.
-- docs/redis.md describes the stored values, which later releases must go on reading.

local TAKE, PEEK, REFUND, UNDO, RESET = 0, 1, 2, 3, 4
local BUCKET, FIXED, SLIDING, LOG = 0, 1, 2, 3
local STEP, RECORD, VALUE = '<BBBBdddddddd', '<ddddddd', '<ddd'
local REFUSED, FOREIGN = -1, -2
local EXACT = 2 ^ 52
-- Added to a bucket's stored carry when that is less than a microsecond earns. It is above any period.
local REMAINDER = 2 ^ 51

-- A call with no steps only loads the script.
if ARGV[1] == '' then return '' end

local call, pcall, pack, unpack = redis.call, redis.pcall, struct.pack, struct.unpack
local floor, min = math.floor, math.min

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

-- Moves a state from the time `from` on to the time `to`.
local function advance(kind, count, period, used, carry, from, to)
  if kind == BUCKET then
    local earned, rest = muldiv(to - from, count, period)
    carry = (carry < period and carry or 0) + rest
    if carry >= period then earned, carry = earned + 1, carry - period end
    if earned >= used then return 0, 0 end
    return used - earned, carry
  end
  local windows = floor(to / period) - floor(from / period)
  if windows == 0 then return used, carry end
  return 0, (kind == SLIDING and windows == 1) and used or 0
end

-- An expiry as Redis wants it. Lua's own conversion keeps only 14 digits.
local function millis(micros)
  local rounded = floor(micros / 1000) + 2
  if rounded < 2 ^ 31 then return string.format('%d', rounded) end
  return string.format('%.0f', min(rounded, EXACT))
end

-- Writes a state. For a log it is a new entry, and `expired` old ones go.
local function save(key, kind, count, period, time, used, carry, slack, expired)
  if kind == LOG then
    -- The push comes first: only a script's first write is refused when memory is full.
    call('RPUSH', key, pack(VALUE, time, used, carry))
    if expired > 0 then call('LTRIM', key, string.format('%d', expired), '-1') end
    return call('PEXPIRE', key, millis(period + slack))
  end
  local life
  if kind == BUCKET then
    life = (used * period - carry) / (count > 0 and count or 1)
    -- The carry counts in this period's units, which a server with another limit would misread. So
    -- the state is stored as it was when the last whole token was earned.
    local rest = count > 0 and carry % count or 0
    time, carry = count > 0 and math.max(time - (carry - rest) / count, 0) or time, rest > 0 and rest + REMAINDER or 0
  else
    life = ((kind == SLIDING and used > 0) and 2 or 1) * period - time % period
  end
  call('SET', key, pack(VALUE, time, used, carry), 'PX', millis(life + slack))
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

-- Removes `units` from the newest log entries that were made no later than `latest`.
local function unlog(key, units, latest, period, slack, now)
  local kept, removed = {}, 0
  while removed < units do
    local entry = call('RPOP', key)
    if not entry then break end
    local time, size, total = unpack(VALUE, entry)
    local cut = time <= latest and min(size, units - removed) or 0
    if cut < size then kept[#kept + 1] = { time, size - cut, total, removed } end
    removed = removed + cut
  end
  for i = #kept, 1, -1 do
    local entry = kept[i]
    call('RPUSH', key, pack(VALUE, entry[1], entry[2], (entry[3] - removed + entry[4]) % EXACT))
  end
  local newest = call('LINDEX', key, '-1')
  if newest then
    call('PEXPIRE', key, millis(math.max(unpack(VALUE, newest) + period - now, 0) + slack))
  end
end

local clock = call('TIME')
local redis_now = clock[1] * 1000000 + clock[2]
local steps, position = ARGV[1], 1
-- `writes` holds a group's charges until its last step shows whether all of them fit.
local records, writes, refused = {}, {}, false

for i, key in ipairs(KEYS) do
  local op, kind, flag, last, now, count, period, capacity, cost, x, y, z
  op, kind, flag, last, now, count, period, capacity, cost, x, y, z, position =
    unpack(STEP, steps, position)

  -- Keys outlive a manual clock's standstill by an hour.
  local slack = 0
  if now < 0 then now = redis_now else slack = 3600000000 end

  local granted, time, used, carry, newest, frees = 0, now, 0, 0, 0, 0
  local stored
  if op == RESET then
    call('DEL', key)
  elseif kind == LOG then
    stored = pcall('LINDEX', key, '-1')
  else
    stored = pcall('GET', key)
  end

  if stored then
    -- Any other error, such as a missing permission, says nothing about the key.
    if type(stored) == 'table' and not stored.err:find('WRONGTYPE', 1, true) then return stored end
    local from = -1
    if type(stored) == 'string' and #stored == 24 then from, used, carry = unpack(VALUE, stored) end
    if from >= 0 and from < 2 * EXACT and used >= 0 and used < EXACT and carry >= 0 and carry < EXACT then
      if from > time then time = from end
      if kind == BUCKET and carry >= REMAINDER then carry = carry - REMAINDER < count and carry - REMAINDER or 0 end
      if kind == LOG then
        newest = from
      else
        used, carry = advance(kind, count, period, used, carry, from, time)
      end
    else
      granted = FOREIGN
    end
  end

  if granted == FOREIGN then
    -- Left as it is.
  elseif op <= PEEK then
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
    end
    if kind == SLIDING then
      local whole, rest = muldiv(carry, period - time % period, period)
      taken = rest > 0 and whole + 1 or whole
    end

    local spare = capacity - used - taken - cost
    if spare < 0 and cost > 0 then
      granted = REFUSED
      -- The flag marks a shadow rule, whose refusal spares its group.
      refused = refused or flag == 0
      -- The expiry may be that of a looser limit, which would hand the key a full bucket too early.
      if op == TAKE and used + taken > 0 then
        local life = time - now
        if kind == LOG then
          life = life + newest + period - time
        elseif kind == BUCKET then
          life = life + (used * period - carry) / (count > 0 and count or 1)
        else
          life = life + ((kind == SLIDING and used > 0) and 2 or 1) * period - time % period
        end
        if call('PTTL', key) < min(floor(life / 1000), EXACT / 2) then call('PEXPIRE', key, millis(life + slack)) end
      end
    elseif op == TAKE and cost > 0 then
      -- `x` is how many tokens a lease would like on top. It gets at most a tenth of what is left.
      granted = x > 0 and cost + min(x, floor(spare / 10)) or cost
      local units, rest, ahead = used + granted, carry, time - now + slack
      if kind == LOG then units, rest = granted, (total + granted) % EXACT end
      if last == 0 then
        writes[#writes + 1] = { key, kind, count, period, time, units, rest, ahead, expired }
      elseif not refused then
        save(key, kind, count, period, time, units, rest, ahead, expired)
      end
    end
  elseif stored and kind == LOG then
    unlog(key, cost, op == UNDO and x or EXACT, period, slack, now)
  elseif stored then
    if op == REFUND then
      if kind == SLIDING and cost > used then carry = carry - min(cost - used, carry) end
      used = used - min(cost, used)
    elseif kind == BUCKET then
      -- The charge left the state `y`, `z` at the time `x`. What has refilled since stays refilled.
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
      local windows = floor(time / period) - floor(x / period)
      if windows == 0 then used = used - min(cost, used) end
      if windows == 1 then carry = carry - min(cost, carry) end
    end
    if used > 0 or (kind == SLIDING and carry > 0) then
      save(key, kind, count, period, time, used, carry, time - now + slack)
    else
      call('DEL', key)
    end
  end
  records[i] = pack(RECORD, granted, time - now, time, used, carry, newest, frees)

  if last == 1 then
    for index = #writes, 1, -1 do
      local w = writes[index]
      if not refused then save(w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8], w[9]) end
      writes[index] = nil
    end
    refused = false
  end
end

return records[2] and table.concat(records) or records[1]
