// A team's volumes, and the sandboxes that have them mounted.

import { get } from './api.js'
import { show } from './dom.js'
import { MIB, number, size, time } from './format.js'
import { badge, card, clipped, heading, ofTeam, quiet, repeat, sandboxLink, table } from './widgets.js'

export function volumes(signal) {
  const list = card(null)
  repeat(signal, 5000, async () => {
    show(list, table(await get('/volumes'), (volume) => volume.volumeID, [
      ['Name', (volume) => clipped(volume.name)],
      ['Capacity', (volume) => size(volume.sizeMB * MIB), 'number'],
      ['Mode', (volume) => (volume.mode === 'ro' ? 'read-only' : volume.mode)],
      ['Writer', (volume) => (volume.writer ? sandboxLink(volume.writer) : quiet('–'))],
      ['Readers', (volume) => number(volume.readers), 'number'],
      ['Saved', (volume) => time(volume.savedAt)],
      ['Storage', (volume) => badge(volume.storage, volume.storage === 'stored' ? 'good' : 'warn')],
    ], 'There are no volumes. Make one with “aenv volume create”.'))
  })
  return [heading('Volumes', ofTeam()), list]
}
