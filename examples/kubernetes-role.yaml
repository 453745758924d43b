# The least that `efalaunch verify --kubernetes --namespace efalaunch` needs.
#
# It is granted to the group efalaunch, which an EKS access entry can give to an IAM role, and to
# the service account efalaunch, for a run from inside the cluster.
apiVersion: v1
kind: Namespace
metadata:
  name: efalaunch
  labels:
    # The baseline level refuses the capability IPC_LOCK. Whoever may create pods here can then
    # create privileged ones too, so grant this role as you would root on the nodes.
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: efalaunch, namespace: efalaunch}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: efalaunch}
rules:
  # The nodes, and the pods that already hold their GPUs.
  - {apiGroups: [""], resources: [nodes, pods], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: efalaunch, namespace: efalaunch}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [create, watch, deletecollection]}
  # A WebSocket opens with a GET. From Kubernetes 1.35 it is also checked as a create.
  - {apiGroups: [""], resources: [pods/exec], verbs: [get, create]}
  # Only read to say why a pod did not start.
  - {apiGroups: [""], resources: [events], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: efalaunch}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: efalaunch}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: efalaunch}
  - {kind: ServiceAccount, name: efalaunch, namespace: efalaunch}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: efalaunch, namespace: efalaunch}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: efalaunch}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: efalaunch}
  - {kind: ServiceAccount, name: efalaunch, namespace: efalaunch}
