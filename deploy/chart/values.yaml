# Built from deploy/Dockerfile, and pushed to a registry of yours.
image: aenv:0.2.0
imagePullSecrets: []

# The database and the store are not part of this chart.
# s3://BUCKET/PREFIX, or a shared directory that nodes.extraVolumes mounts.
store: ""

# Either name a Secret with these keys, or give their values below. Only the first two are required:
# AENV_DATABASE, AENV_API_KEY, AENV_SECRETS_KEY, AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY.
# Secrets and header rules need AENV_SECRETS_KEY, such as `openssl rand -hex 32` gives.
existingSecret: ""
secrets: {}

# Variables for gateways and nodes alike, such as AENV_DOMAIN, AWS_REGION and AWS_ENDPOINT_URL.
env: {}

# A kubernetes.io/dockerconfigjson Secret, with which nodes pull sandboxes' images.
registrySecret: ""

# Private certificate authorities, in PEM. Each is {secret: NAME} or {configMap: NAME}, with `key` if that is not ca.crt.
ca:
  # The database's URL must also ask for verification, with ?sslmode=verify-full.
  database: {}
  store: {}
  # By HOST[:PORT], as in {"registry.example:5000": {configMap: registry-ca}}.
  registries: {}

gateway:
  replicas: 2
  maxUnavailable: 1
  # How long a pod that is being replaced lets its requests and streams finish.
  shutdownSeconds: 300
  # How long a new pod has to start, which includes migrating the database.
  startupSeconds: 600
  priorityClassName: ""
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
  # These four are added to each pod as they are.
  podAnnotations: {}
  initContainers: []
  extraVolumes: []
  extraVolumeMounts: []

nodes:
  # Whether gateways reach nodes over TLS, with a certificate that the chart makes.
  tls: true
  # For a role that lets nodes use the store without keys.
  serviceAccountName: ""
  # How many pods of a pool are drained and replaced at once.
  maxUnavailable: 1
  # How long a pod has to hand over its sandboxes. After two thirds of that, it pauses the rest in its home.
  drainSeconds: 900
  # The kubelet does not evict a pod of this class when its host is short of memory or disk.
  priorityClassName: system-node-critical
  # For pools without resources of their own. Request most of a host, or the scheduler gives the rest to other pods.
  resources:
    requests: {cpu: 1, memory: 2Gi}
  # The free disk that a node keeps, as a size or a percentage. By default the kubelet starts to evict at 15%.
  diskReserve: 20%
  # CIDR blocks to close to sandboxes. List the cluster's pod and Service ranges unless they are private addresses.
  denyRanges: []
  # The addresses of the links to sandboxes, such as 172.29.0.0/19, if the cluster or its network uses 10.174.0.0/19.
  sandboxRange: ""
  # Where hosts keep their kernel modules, from which a node loads ublk_drv. With "" nothing is mounted.
  kernelModules: /lib/modules
  # Keeps Karpenter from removing hosts, and has Cluster Autoscaler signal a pod before it removes one. To stop the
  # latter altogether, annotate the hosts as docs/guides/cluster.md says.
  protectFromAutoscalers: true
  # These four are added to each pod as they are.
  podAnnotations: {}
  initContainers: []
  extraVolumes: []
  extraVolumeMounts: []
  # A DaemonSet for each pool. No host may be in two.
  pools:
    kvm:
      enabled: true
      nodeSelector: {aenv/pool: kvm}
      # Beside these, every pool tolerates a taint with the key aenv/pool.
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
