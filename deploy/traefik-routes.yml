# The routes of traefik.yml.
#
#   client -> drop forged headers -> check with weirgate -> app
#
# When weirgate is down or silent, Traefik answers 500: nothing passes unchecked.

http:
  routers:
    app:
      rule: PathPrefix(`/`)
      middlewares: [weirgate]
      service: app

  services:
    app:
      loadBalancer:
        servers:
          - url: http://127.0.0.1:3000 # your application

  middlewares:
    # Use this chain, and never weirgate-check alone.
    weirgate:
      chain:
        middlewares: [weirgate-drop-claims, weirgate-check]

    # A load balancer passes on whatever its client sent, and Traefik trusts the balancer.
    weirgate-drop-claims:
      headers:
        customRequestHeaders:
          # With these gone, forwardAuth describes the real request. Otherwise a client could name
          # an exempt path.
          X-Forwarded-Method: ""
          X-Forwarded-Uri: ""
          Forwarded: ""
          Weirgate-Max-Delay: ""
          # The policy's user_header and plan_header: change the names here if yours differ. A
          # middleware that verifies the user goes between this one and weirgate-check.
          X-User-Id: ""
          X-Plan: ""

    weirgate-check:
      forwardAuth:
        address: http://127.0.0.1:8080/check
        # Keeps the client's address that a trusted load balancer gave. The entry point has already
        # removed X-Forwarded-For from everyone else.
        trustForwardHeader: true
        maxResponseBodySize: 4096
