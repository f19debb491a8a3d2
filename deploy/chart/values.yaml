# Built from deploy/Dockerfile, and pushed to a registry of yours.
image: aenv:0.1.0
imagePullSecrets: []

# The database and the store are not part of this chart.
# s3://BUCKET/PREFIX
store: ""

# Either name a Secret with these keys, or give their values below. Only the first two are required:
# AENV_DATABASE, AENV_API_KEY, AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY.
existingSecret: ""
secrets: {}

# Variables for gateways and nodes alike, such as AENV_DOMAIN, AWS_REGION and AWS_ENDPOINT_URL.
env: {}

gateway:
  replicas: 2
  maxUnavailable: 1
  # A kubernetes.io/tls Secret. With one, the gateways serve HTTPS.
  tlsSecret: ""
  service:
    type: ClusterIP
    port: 8000
    annotations: {}
  resources:
    requests: {cpu: 500m, memory: 256Mi}
  nodeSelector: {}
  tolerations: []

nodes:
  # Whether gateways reach nodes over TLS, with a certificate that the chart makes.
  tls: true
  # For a role that lets nodes use the store without keys.
  serviceAccountName: ""
  # How many pods of a pool are drained and replaced at once.
  maxUnavailable: 1
  # How long a pod has to hand over its sandboxes.
  drainSeconds: 900
  # A DaemonSet for each pool. No host may be in two.
  pools:
    kvm:
      enabled: true
      nodeSelector: {aenv/pool: kvm}
      tolerations: []
      # The directory of the host that is the node's home.
      home: /var/lib/aenv
      # A memory limit here bounds the node together with its sandboxes.
      resources: {}
      env:
        # `auto` would fall back on emulation, which is no security boundary.
        AENV_HYPERVISOR: firecracker
    # For hosts whose /dev/kvm is PVM. Their homes must hold a guest kernel and a Firecracker that were built for it.
    pvm:
      enabled: false
      nodeSelector: {aenv/pool: pvm}
      tolerations: []
      home: /var/lib/aenv
      resources: {}
      env:
        AENV_HYPERVISOR: firecracker
        AENV_KERNEL: /var/lib/aenv/pvm/vmlinux
        AENV_FIRECRACKER: /var/lib/aenv/pvm/firecracker
