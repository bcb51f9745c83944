-- Checks as a proxy sends them, for many clients. Arguments: MODE [COUNT]
--   rotate COUNT   goes round COUNT addresses, from requests made in advance
--   tally COUNT    the same, and counts the statuses, which slows wrk down
--   newcomers      never repeats an address or a user, and counts the statuses
--   flood COUNT    as a load balancer: new addresses, and one request in five from COUNT known ones

local function check(client, path, user)
  local address = string.format("2001:db8:%x:%x::1", math.floor(client / 65536), client % 65536)
  if not user then
    address = string.format("10.%d.%d.%d", math.floor(client / 65536), math.floor(client / 256) % 256, client % 256)
  end
  return wrk.format("GET", nil, {
    ["X-Forwarded-For"] = address,
    ["X-Forwarded-Method"] = "GET",
    ["X-Forwarded-Uri"] = path,
    ["X-User-Id"] = user,
  })
end

local threads = {}

function setup(thread)
  table.insert(threads, thread)
  thread:set("id", #threads)
end

function init(args)
  local mode, count, sent = args[1], tonumber(args[2]), 0
  unexpected = 0

  if mode == "newcomers" then
    request = function()
      sent = sent + 1
      return check(sent, sent % 4 == 0 and "/closed" or "/once", "user-" .. sent)
    end
  elseif mode == "flood" then
    request = function()
      sent = sent + 1
      if sent % 5 == 0 then
        return wrk.format("GET", "/drained", { ["X-Forwarded-For"] = "192.0.2." .. (sent / 5 % count + 1) })
      end
      local address = string.format("2001:db8:%x:%x::1", id * 4096 + math.floor(sent / 65536), sent % 65536)
      return wrk.format("GET", "/new", { ["X-Forwarded-For"] = address })
    end
  else
    local requests = {}
    for client = 1, count do
      requests[client] = check(client, "/items/" .. client)
    end
    sent = id * 7919
    request = function()
      sent = sent + 1
      return requests[sent % count + 1]
    end
  end

  if mode ~= "rotate" then
    response = function(status)
      if status ~= 200 and status ~= 429 then unexpected = unexpected + 1 end
    end
  end
end

function done(summary, latency)
  local others, errors = 0, summary.errors
  for _, thread in ipairs(threads) do others = others + thread:get("unexpected") end
  print(string.format("requests=%d denied=%d unexpected=%d broken=%d micros=%d p99=%d",
    summary.requests, errors.status, others, errors.connect + errors.read + errors.write,
    summary.duration, latency:percentile(99)))
end
