# envoy.yaml, whose comments apply here too, with a report of the tokens that each response used.
# The application gives their number in the header X-Used-Tokens, and rules with unit = "tokens"
# are charged for them. It needs Envoy 1.33 or later. See docs/envoy.md.

admin:
  address:
    socket_address: { address: 127.0.0.1, port_value: 9901 }

static_resources:
  listeners:
    - name: public
      address:
        socket_address: { address: 0.0.0.0, port_value: 8000 }
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: public
                use_remote_address: true
                xff_num_trusted_hops: 0
                route_config:
                  virtual_hosts:
                    - name: app
                      domains: ["*"]
                      routes:
                        - match: { prefix: / }
                          route: { cluster: app }
                      request_headers_to_remove: [x-user-id, x-plan]
                      # Envoy reads hits_addend only here, not in the host's own rate_limits.
                      typed_per_filter_config:
                        envoy.filters.http.ratelimit:
                          "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimitPerRoute
                          rate_limits:
                            # Before the request: the descriptors of envoy.yaml.
                            - actions: [&address { remote_address: {} }]
                            - actions: [&method { request_headers: { header_name: ":method", descriptor_key: method } }]
                            - actions:
                                - &override
                                  request_headers:
                                    { header_name: x-http-method-override, descriptor_key: x-http-method-override }
                            - actions: [&path { request_headers: { header_name: ":path", descriptor_key: path } }]
                            - actions: [&key { request_headers: { header_name: x-api-key, descriptor_key: x-api-key } }]
                            - actions:
                                - &user
                                  metadata:
                                    descriptor_key: user
                                    metadata_key: { key: envoy.filters.http.jwt_authn, path: [{ key: payload }, { key: sub }] }
                            - actions:
                                - &plan
                                  metadata:
                                    descriptor_key: plan
                                    metadata_key: { key: envoy.filters.http.jwt_authn, path: [{ key: payload }, { key: plan }] }
                            # After the response: the same, each with `used` and the count. A response that gives
                            # no count then causes no call. A descriptor without them would be a second check.
                            - actions: [*address, &used { generic_key: { descriptor_key: used, descriptor_value: tokens } }]
                              hits_addend: &tokens { format: "%DYNAMIC_METADATA(weirgate:tokens)%" }
                              apply_on_stream_done: true
                            - { actions: [*method, *used], hits_addend: *tokens, apply_on_stream_done: true }
                            - { actions: [*override, *used], hits_addend: *tokens, apply_on_stream_done: true }
                            - { actions: [*path, *used], hits_addend: *tokens, apply_on_stream_done: true }
                            - { actions: [*key, *used], hits_addend: *tokens, apply_on_stream_done: true }
                            - { actions: [*user, *used], hits_addend: *tokens, apply_on_stream_done: true }
                            - { actions: [*plan, *used], hits_addend: *tokens, apply_on_stream_done: true }
                http_filters:
                  - name: envoy.filters.http.jwt_authn
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.jwt_authn.v3.JwtAuthentication
                      providers:
                        main:
                          issuer: https://auth.example.com
                          local_jwks: { filename: /etc/envoy/jwks.json }
                          payload_in_metadata: payload
                          forward: true
                      rules:
                        - match: { prefix: / }
                          requires:
                            requires_any:
                              requirements:
                                - provider_name: main
                                - allow_missing_or_failed: {}
                  - name: envoy.filters.http.ratelimit
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit
                      domain: weirgate
                      timeout: 1s
                      failure_mode_deny: false
                      enable_x_ratelimit_headers: DRAFT_VERSION_03
                      rate_limit_service:
                        transport_api_version: V3
                        grpc_service:
                          envoy_grpc: { cluster_name: weirgate }
                  # Takes the count from the response. Any filter that sets this metadata will do.
                  - name: envoy.filters.http.header_to_metadata
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.header_to_metadata.v3.Config
                      response_rules:
                        - header: x-used-tokens
                          on_header_present: { metadata_namespace: weirgate, key: tokens, type: NUMBER }
                          remove: true
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router

  clusters:
    - name: weirgate
      type: STRICT_DNS
      connect_timeout: 1s
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config:
            http2_protocol_options: {}
      circuit_breakers:
        thresholds:
          - { max_requests: 1000000, max_pending_requests: 1000000 }
      load_assignment:
        cluster_name: weirgate
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: { address: 127.0.0.1, port_value: 8081 }

    - name: app
      type: STRICT_DNS
      connect_timeout: 1s
      load_assignment:
        cluster_name: app
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: { address: 127.0.0.1, port_value: 3000 }
