# Writes `lines` requests in `format`: 1,000 a second, up to three seconds out of order. Half come
# from 100 busy clients, and half evenly from all `clients`.
BEGIN {
    srand(1)
    agent = "Mozilla/5.0 (Windows NT 10.0; Win64; x64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/143.0.0.0 Safari/537.36"
    referer = "https://shop.example/products"
    if (format == "w3c") print "#Fields: date time s-ip cs-method cs-uri-stem cs-uri-query s-port cs-username c-ip cs(User-Agent) sc-status"
    if (format == "w3c") gsub(" ", "+", agent)
    for (line = 0; line < lines; line++) {
        time = line / 1000 + rand() * 3
        client = int(rand() * (line % 2 ? clients : 100))
        ip = "10." int(client / 65536) "." int(client / 256) % 256 "." client % 256
        method = rand() < 0.1 ? "POST" : "GET"
        path = method == "POST" ? "/login" : "/products/" int(rand() * 10000)
        request = "\"" method " " path " HTTP/1.1\""
        clock = sprintf("%02d:%02d:%02d", time / 3600, time / 60 % 60, time % 60)
        fine = sprintf("%s.%03d", clock, time * 1000 % 1000)
        iso = "2026-03-10T" fine "Z"
        stamp = "[10/Mar/2026:" clock " +0000]"
        combined = ip " - - " stamp " " request " 200 5120 \"" referer "\" \"" agent "\""

        if (format == "combined") print combined
        else if (format == "syslog") print "Mar 10", clock, "198.51.100.9 nginx:", combined
        else if (format == "haproxy") print "Mar 10", clock, "lb haproxy[7]:", ip ":50001 [10/Mar/2026:" fine "] fe be/s1 0/0/1/2/3 200 5120 - - ---- 1/1/0/0/0 0/0", request
        else if (format == "envoy") print "[" iso "]", request, "200 - 0 5120 2 1 \"" ip "\" \"" agent "\" \"id\" \"shop.example\" \"198.51.100.9:80\""
        else if (format == "alb") print "https", iso, "app/shop/50dc6c495c0c9188", ip ":50001 198.51.100.9:80 0.001 0.002 0.000 200 200 90 5120", request, "\"" agent "\""
        else if (format == "s3") print "79a59df900b949e55d96a1e698fbaced shop", stamp, ip, "- 3E57427F REST.GET.OBJECT a", request, "200 - 5120 5120 7 6 \"-\" \"" agent "\""
        else if (format == "w3c") print "2026-03-10", clock, "198.51.100.9", method, path, "- 443 -", ip, agent, 200
        else if (format == "heroku") print iso, "heroku[router]: at=info method=" method, "path=\"" path "\" host=shop.example request_id=12190c4f-39b3 fwd=\"" ip "\" dyno=web.1 connect=1ms service=18ms status=200 bytes=5120"
        else if (format == "docker") { gsub("\"", "\\\"", combined); print "{\"log\":\"" combined "\\n\",\"stream\":\"stdout\",\"time\":\"" iso "\"}" }
        else if (format == "nginx-json") print "{\"time\":\"2026-03-10T" clock "+00:00\",\"remote_addr\":\"" ip "\",\"request\":" request ",\"status\":200,\"http_user_agent\":\"" agent "\"}"
        else if (format == "caddy") printf "{\"level\":\"info\",\"ts\":%.6f,\"logger\":\"http.log.access\",\"msg\":\"handled request\",\"request\":{\"remote_ip\":\"%s\",\"client_ip\":\"%s\",\"method\":\"%s\",\"uri\":\"%s\",\"headers\":{\"User-Agent\":[\"%s\"]}},\"size\":5120,\"status\":200}\n", 1773100800 + time, ip, ip, method, path, agent
        else printf "{\"time\": %.3f, \"key\": \"%s\", \"cost\": 1}\n", 1773100800 + time, ip
    }
}
