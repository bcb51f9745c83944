# Turns the 403 of a denial into 429 with Retry-After, for the Ingress of ingress-nginx.yaml.
#
# FIRST set both of these in the controller's ConfigMap, or it refuses or skips the whole Ingress:
#   allow-snippet-annotations: "true"
#   annotations-risk-level: Critical
# They let anyone who can write an Ingress configure nginx. With auth-keepalive, denials stay 403.
#
#   kubectl patch ingress app --patch-file ingress-nginx-429.yaml
metadata:
  annotations:
    nginx.ingress.kubernetes.io/configuration-snippet: |
      auth_request_set $weirgate_retry $upstream_http_retry_after;
      auth_request_set $weirgate_reason $upstream_http_weirgate_reason;
      error_page 403 = @weirgate_denied;
    nginx.ingress.kubernetes.io/server-snippet: |
      location @weirgate_denied {
          add_header Retry-After $weirgate_retry always;
          if ($weirgate_reason = unavailable) { return 503; }
          if ($weirgate_retry) { return 429; }
          return 403;
      }
