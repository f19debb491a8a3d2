FROM registry.test/debian
