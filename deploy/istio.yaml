# Makes Istio's ingress gateway ask weirgate about each request. See docs/envoy.md.
#
#   kubectl apply -f istio.yaml
#   kubectl -n istio-system patch deployment istio-ingressgateway --patch-file istio-gateway.yaml
#
# It expects a Service named weirgate in the namespace weirgate, whose port 8081 is named grpc.
#
# The two filters differ only in the gateway that they select: the first as istioctl installs it, the
# second as Istio's Helm guide does. With no selector, they would limit egress gateways too.

apiVersion: networking.istio.io/v1alpha3
kind: EnvoyFilter
metadata:
  name: weirgate
  namespace: istio-system
spec:
  workloadSelector:
    labels:
      istio: ingressgateway
  configPatches:
    # Just before the router, so after the filter that verifies tokens.
    - applyTo: HTTP_FILTER
      match:
        context: GATEWAY
        listener:
          filterChain:
            filter:
              name: envoy.filters.network.http_connection_manager
              subFilter:
                name: envoy.filters.http.router
      patch:
        operation: INSERT_BEFORE
        value:
          name: envoy.filters.http.ratelimit
          typed_config:
            "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit
            domain: weirgate
            # A request that has no answer by then is admitted. A busy server can miss Envoy's
            # default of 0.02s.
            timeout: 1s
            # With true, such a request gets a 500 instead.
            failure_mode_deny: false
            enable_x_ratelimit_headers: DRAFT_VERSION_03
            rate_limit_service:
              transport_api_version: V3
              grpc_service:
                envoy_grpc:
                  cluster_name: outbound|8081||weirgate.weirgate.svc.cluster.local
                  authority: weirgate.weirgate.svc.cluster.local

    # One descriptor for each attribute, because Envoy leaves out a whole descriptor if one of its
    # values is missing.
    - applyTo: VIRTUAL_HOST
      match:
        context: GATEWAY
      patch:
        operation: MERGE
        value:
          rate_limits:
            # Behind load balancers, set the gateway's numTrustedProxies to their number.
            - actions:
                - remote_address: {}
            - actions:
                - request_headers: { header_name: ":method", descriptor_key: method }
            - actions:
                - request_headers:
                    { header_name: x-http-method-override, descriptor_key: x-http-method-override }
            - actions:
                - request_headers: { header_name: ":path", descriptor_key: path }
            # For rules by "header:x-api-key".
            - actions:
                - request_headers: { header_name: x-api-key, descriptor_key: x-api-key }
            # The user and the plan come from the token that a RequestAuthentication has verified.
            # Never take them from a request header, which the client can set.
            - actions:
                - metadata:
                    descriptor_key: user
                    metadata_key:
                      key: envoy.filters.http.jwt_authn
                      path: [{ key: payload }, { key: sub }]
            - actions:
                - metadata:
                    descriptor_key: plan
                    metadata_key:
                      key: envoy.filters.http.jwt_authn
                      path: [{ key: payload }, { key: plan }]
---
apiVersion: networking.istio.io/v1alpha3
kind: EnvoyFilter
metadata:
  name: weirgate-helm
  namespace: istio-system
spec:
  workloadSelector:
    labels:
      istio: ingress
  configPatches:
    - applyTo: HTTP_FILTER
      match:
        context: GATEWAY
        listener:
          filterChain:
            filter:
              name: envoy.filters.network.http_connection_manager
              subFilter:
                name: envoy.filters.http.router
      patch:
        operation: INSERT_BEFORE
        value:
          name: envoy.filters.http.ratelimit
          typed_config:
            "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit
            domain: weirgate
            timeout: 1s
            failure_mode_deny: false
            enable_x_ratelimit_headers: DRAFT_VERSION_03
            rate_limit_service:
              transport_api_version: V3
              grpc_service:
                envoy_grpc:
                  cluster_name: outbound|8081||weirgate.weirgate.svc.cluster.local
                  authority: weirgate.weirgate.svc.cluster.local
    - applyTo: VIRTUAL_HOST
      match:
        context: GATEWAY
      patch:
        operation: MERGE
        value:
          rate_limits:
            - actions:
                - remote_address: {}
            - actions:
                - request_headers: { header_name: ":method", descriptor_key: method }
            - actions:
                - request_headers:
                    { header_name: x-http-method-override, descriptor_key: x-http-method-override }
            - actions:
                - request_headers: { header_name: ":path", descriptor_key: path }
            - actions:
                - request_headers: { header_name: x-api-key, descriptor_key: x-api-key }
            - actions:
                - metadata:
                    descriptor_key: user
                    metadata_key:
                      key: envoy.filters.http.jwt_authn
                      path: [{ key: payload }, { key: sub }]
            - actions:
                - metadata:
                    descriptor_key: plan
                    metadata_key:
                      key: envoy.filters.http.jwt_authn
                      path: [{ key: payload }, { key: plan }]
