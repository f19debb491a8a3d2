{{- $nodes := .Values.nodes }}
{{- $store := required "set store to s3://BUCKET/PREFIX" .Values.store }}
{{- $scheme := ternary "HTTPS" "HTTP" $nodes.tls }}
{{- range $name, $pool := $nodes.pools }}
{{- if $pool.enabled }}
{{- $labels := include "aenv.labels" (list $ (printf "node-%s" $name)) }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ printf "%s-node-%s" $.Release.Name $name | quote }}
  labels: {{- $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  updateStrategy:
    rollingUpdate: {maxUnavailable: {{ $nodes.maxUnavailable }}}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations:
        aenv/secrets: {{ omit $.Values.secrets "AENV_API_KEY" | toJson | sha256sum }}
    spec:
      {{- include "aenv.pod" $ | nindent 6 }}
      serviceAccountName: {{ $nodes.serviceAccountName | quote }}
      nodeSelector: {{ toJson $pool.nodeSelector }}
      tolerations: {{ toJson ($pool.tolerations | default list) }}
      terminationGracePeriodSeconds: {{ $nodes.drainSeconds }}
      containers:
        - name: node
          image: {{ $.Values.image | quote }}
          args: [node]
          env:
            - {name: AENV_NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: AENV_ADVERTISE, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            {{- include "aenv.secrets" (list $ "AENV_DATABASE" "AWS_ACCESS_KEY_ID" "AWS_SECRET_ACCESS_KEY") | indent 12 }}
            {{- include "aenv.variables" (merge (dict "AENV_STORE" $store) ($pool.env | default dict) $.Values.env) | indent 12 }}
            {{- if $nodes.tls }}{{ include "aenv.tlsVariables" $ | indent 12 }}{{ end }}
          ports: [{name: peers, containerPort: 8000}]
          # There is no liveness probe, since a restart of the container would end its sandboxes.
          readinessProbe:
            httpGet: {path: /ready, port: peers, scheme: {{ $scheme }}}
            timeoutSeconds: 5
          resources: {{ toJson ($pool.resources | default dict) }}
          securityContext: {privileged: true}
          volumeMounts:
            - {name: home, mountPath: /var/lib/aenv}
            # Loop and ublk devices appear while it runs.
            - {name: devices, mountPath: /dev}
            {{- if $nodes.tls }}
            - {name: tls, mountPath: /etc/aenv/tls, readOnly: true}
            {{- end }}
      volumes:
        - {name: home, hostPath: {path: {{ $pool.home | default "/var/lib/aenv" | quote }}, type: DirectoryOrCreate}}
        - {name: devices, hostPath: {path: /dev}}
        {{- if $nodes.tls }}
        - {name: tls, secret: {secretName: {{ printf "%s-node-tls" $.Release.Name | quote }}}}
        {{- end }}
{{- end }}
{{- end }}
