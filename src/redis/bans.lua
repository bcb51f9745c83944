-- The journal of bans: a list, each of whose elements is one or more whole lines.
-- It does what `verb` says, and then gives what follows the caller's cursor.
local key, verb, position, last_line, lifetime = KEYS[1], ARGV[1], tonumber(ARGV[2]), ARGV[3], ARGV[4]
local FIRST_ELEMENT, PAGE_ELEMENTS, PAGE_BYTES = 5, 256, 262144

local function cursor_holds()
  local element = position > 0 and redis.call('LINDEX', key, position - 1)
  return element and string.sub(element, -#last_line) == last_line
end

if verb == 'append' then
  redis.call('RPUSH', key, ARGV[FIRST_ELEMENT])
  if redis.call('PTTL', key) < tonumber(lifetime) then
    redis.call('PEXPIRE', key, lifetime)
  end
elseif verb == 'replace' and cursor_holds() and redis.call('LLEN', key) == position then
  for index = FIRST_ELEMENT, #ARGV do
    redis.call('RPUSH', key, ARGV[index])
  end
  redis.call('LTRIM', key, position, -1)
end

local start, length = cursor_holds() and position or 0, redis.call('LLEN', key)
local page, bytes = {}, 0
while start + #page < length and #page < PAGE_ELEMENTS and bytes < PAGE_BYTES do
  local element = redis.call('LINDEX', key, start + #page)
  page[#page + 1], bytes = element, bytes + #element
end
local time = redis.call('TIME')
return { start, start + #page, length, time[1], time[2], table.concat(page) }
