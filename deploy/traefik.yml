# weirgate behind Traefik 3. Start `weirgate serve --policy FILE`, and run
# `traefik --configFile traefik.yml` in this directory. The routes are in traefik-routes.yml.

entryPoints:
  web:
    address: 127.0.0.1:8000 # your public address, once you have tried it
    forwardedHeaders:
      # The load balancers in front of Traefik, such as ["10.0.0.0/8"]. Name them in the policy's
      # trusted_proxies too, or all their clients share one bucket. Never set `insecure`.
      trustedIPs: []

providers:
  file:
    filename: traefik-routes.yml

global:
  checkNewVersion: false
